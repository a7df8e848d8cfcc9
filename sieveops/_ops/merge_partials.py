"""`merge_partials`: joins attention results over disjoint key sets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_float32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, record, result
from sieveops._ops.op import Op, size_class
from sieveops._ops.sample import MODEL, RANKS, Sample, floats


@record("merge_partials")
class MergePartialsCall(Record):
    outs: Tensor
    lses: Tensor
    sink: Tensor | None = None
    out: Tensor = result()  # may be one of the parts
    out_lse: Tensor = result()


def merge_partials(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The attention result `(out [T, H, D], lse [T, H])` over the union of N disjoint key sets.

    A part whose lse is -inf, +inf or NaN is empty, and its out is not used. If all are, out = 0 and lse = -inf.

    Args:
        outs: `[N, T, H, D]`, or N tensors, which are stacked first. The result has their dtype.
        lses: `[N, T, H]` or N tensors, in natural log.
        sink: `[H]`, applied here, once. The returned lse leaves it out.
    """
    call = MergePartialsCall(outs=outs, lses=lses, sink=sink, out=out)  # type: ignore[arg-type]
    MERGE_PARTIALS(call, backend)
    return call.out, call.out_lse


def _stacked_shape(
    name: str, parts: Tensor | Sequence[Tensor], axes: str, device: torch.device | None
) -> tuple[tuple[int, ...], Tensor]:
    """The shape that the parts have when stacked, and a tensor with their dtype and device."""
    if not isinstance(parts, (list, tuple)):
        return tuple(check.tensor(name, parts, f"N{axes}", check.FLOATS, device)), parts  # type: ignore[arg-type,return-value]
    if not parts:
        raise ValueError(f"{name} must hold at least one tensor, got an empty sequence")
    shape = check.tensor(f"{name}[0]", parts[0], axes, check.FLOATS, device)
    for index, part in enumerate(parts):
        check.shaped(f"{name}[{index}]", part, shape, (parts[0].dtype,), parts[0].device)
    return (len(parts), *shape), parts[0]


def _stacked(parts: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(parts, Tensor):
        return parts
    # With `out=` it is beyond autocast, which stays on while a call is traced.
    return torch.stack(list(parts), out=parts[0].new_empty((len(parts), *parts[0].shape)))


class _MergePartials(Op[MergePartialsCall]):
    def check(self, call: MergePartialsCall) -> Tensor:
        shape, main = _stacked_shape("outs", call.outs, "THD", None)
        lse_shape, _ = _stacked_shape("lses", call.lses, "TH", main.device)
        if lse_shape != shape[:3]:
            raise ValueError(f"lses must have shape {list(shape[:3])} to match outs, got {list(lse_shape)}")
        if shape[3] == 0:
            raise ValueError(f"outs must be at least 1 wide, got shape {list(shape)}")
        if call.sink is not None:
            check.shaped("sink", call.sink, (shape[2],), check.FLOATS, main.device)
        if call.out is not None:
            check.output(call.out, shape[1:], main.dtype, main.device)
        return main

    def describe(self, call: MergePartialsCall, hardware: Hardware) -> Combination:
        main = call.outs if isinstance(call.outs, Tensor) else call.outs[0]
        rows, heads, dim = main.shape[-3:]
        return Combination(
            self.name,
            hardware,
            main.dtype,
            main.dtype,
            heads=heads,
            dim=dim,
            parts=len(call.outs),
            rows=size_class(rows),
        )

    def allocate(self, call: MergePartialsCall) -> None:
        call.outs, call.lses = _stacked(call.outs), _stacked(call.lses)
        if call.out is None:
            call.out = call.outs.new_empty(call.outs.shape[1:])
        if call.out_lse is None:
            call.out_lse = call.outs.new_empty(call.outs.shape[1:3], dtype=torch.float32)

    def normalize(self, call: MergePartialsCall) -> None:
        call.outs, call.lses = unit_stride(call.outs), as_float32(call.lses)
        if call.sink is not None:
            call.sink = as_float32(call.sink)

    def sample(self, sample: Sample) -> dict[str, Any]:
        outs = floats(RANKS, sample.rows, sample.heads, sample.shape.dim or MODEL.latent_dim, dtype=torch.bfloat16)
        return {"outs": outs, "lses": floats(*outs.shape[:3])}


MERGE_PARTIALS = _MergePartials(MergePartialsCall, merge_partials)
