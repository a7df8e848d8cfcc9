"""`transform`."""

from collections.abc import Callable

from torch import Tensor

from sieveops._data.transforms import Rotary
from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.params import I64, POINTER
from sieveops.backends.cuda.portable.kernel import PortableOp
from sieveops.backends.cuda.portable.teams import (
    Geometry,
    Steps,
    TeamKernel,
    heads_strides,
    prepare_teams,
    team_objections,
)
from sieveops.dispatch import TransformCall

_KERNEL = TeamKernel("transform", out=POINTER, row_stride=I64, head_stride=I64)


@Prepared
def _transform(call: TransformCall) -> Callable[[TransformCall], None]:
    x, rotary, strides = call.x, call.rotary, heads_strides(call.out)

    def prepare(x: Tensor, steps: Steps) -> Callable[..., None]:
        fixed = dict(zip(("row_stride", "head_stride"), strides, strict=True))
        return prepare_teams(_KERNEL, x, steps, fixed, {}, out_strides=strides)

    whole = in_place = prepare(x, Steps(call.norm, rotary, call.hadamard))
    skipped_bytes = 0
    if rotary is not None and call.norm is None and not call.hadamard and strides == heads_strides(x):
        # In place, a rotation need touch no other channel.
        start, count = rotary._start(x.shape[-1]), rotary.table.shape[1]
        alone = Rotary(rotary.table, rotary.positions, interleaved=rotary.interleaved, inverse=rotary.inverse)
        in_place, skipped_bytes = prepare(x.narrow(-1, start, count), Steps(None, alone, False)), start * x.itemsize

    def run(call: TransformCall) -> None:
        x, out, launch = call.x.data_ptr(), call.out.data_ptr(), whole
        if x == out:
            x, out, launch = x + skipped_bytes, out + skipped_bytes, in_place
        launch(x, 0, call.norm, call.rotary, out, out=out)

    return run


_EXAMPLE = _KERNEL.spec(Geometry(512, 512, has_heads=True, normed=512, offset=448, turned=64))  # DeepSeek V4's query
TRANSFORM = PortableOp(_transform, (_EXAMPLE,), team_objections, features=("norm", "rotary", "hadamard"))
