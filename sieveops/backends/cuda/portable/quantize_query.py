"""`quantize_query`."""

from collections.abc import Callable
from typing import Any

import torch

from sieveops._data.elements import E4M3, MX_GROUP, QUERY_CODECS, Codecs
from sieveops._dispatch.prepared import Prepared
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_DTYPE, ELEMENT, constant
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct
from sieveops.backends.cuda.portable.cache_view import SCALE_RULE, scale_rule
from sieveops.backends.cuda.portable.kernel import PortableOp, byte_stride, launch_threads, portable_spec
from sieveops.backends.cuda.portable.teams import (
    INDEX_STEPS,
    Steps,
    TeamKernel,
    prepare_teams,
    team_objections,
)
from sieveops.dispatch import Combination, QuantizeQueryCall

_PLAIN = portable_spec(
    "quantize_query",
    Struct(
        "Params",
        rule=SCALE_RULE,
        q=POINTER,
        weights=POINTER,
        out=POINTER,
        out_weights=POINTER,
        row_stride=I64,
        head_stride=I64,
        weights_stride=I64,
        num_vectors=I64,
        heads=I32,
        dim=I32,
        type=ELEMENT,
        weights_type=ELEMENT,
        out_type=ELEMENT,
        lanes_shift=I32,
        scale=F32,
    ),
)
_TRANSFORMING = TeamKernel(
    "transform_and_quantize",
    rule=SCALE_RULE,
    mxfp4=SCALE_RULE,
    weights=POINTER,
    out=POINTER,
    out_weights=POINTER,
    weights_stride=I64,
    scale=F32,
)


@Prepared
def _quantize_query(call: QuantizeQueryCall) -> Callable[[QuantizeQueryCall], None]:
    fixed = {
        "rule": scale_rule(QUERY_CODECS[call.dtype]),
        "weights_stride": byte_stride(call.weights, 0),
        "scale": call.scale,
    }
    return (_prepare_transforming if call.features_in_use() else _prepare_plain)(call, fixed)


def _prepare_plain(call: QuantizeQueryCall, fixed: dict[str, Any]) -> Callable[[QuantizeQueryCall], None]:
    rows, heads, dim = call.q.shape
    lanes_shift = min(((dim - 1) // CHUNK).bit_length(), 5)
    fill = _PLAIN.params.partial(
        **fixed,
        row_stride=byte_stride(call.q, 0),
        head_stride=byte_stride(call.q, 1),
        num_vectors=rows * heads,
        heads=heads,
        dim=dim,
        type=CODE_OF_DTYPE[call.q.dtype],
        weights_type=CODE_OF_DTYPE[call.weights.dtype],
        out_type=CODE_OF_DTYPE[call.dtype],
        lanes_shift=lanes_shift,
    )

    def run(call: QuantizeQueryCall) -> None:
        out, out_weights = call.out.data_ptr(), call.out_weights.data_ptr()
        params = fill(q=call.q.data_ptr(), weights=call.weights.data_ptr(), out=out, out_weights=out_weights)
        launch_threads(_PLAIN, call.q, rows * heads << lanes_shift, params)

    return run


def _prepare_transforming(call: QuantizeQueryCall, fixed: dict[str, Any]) -> Callable[[QuantizeQueryCall], None]:
    steps, defines = Steps(None, call.rotary, call.hadamard), _defines(call.weights.dtype, call.dtype, call.fp4)
    launch = prepare_teams(_TRANSFORMING, call.q, steps, {**fixed, "mxfp4": scale_rule(Codecs.MXFP4)}, defines)

    def run(call: QuantizeQueryCall) -> None:
        out, weights, out_weights = call.out.data_ptr(), call.weights.data_ptr(), call.out_weights.data_ptr()
        launch(call.q.data_ptr(), 0, None, call.rotary, out, weights=weights, out=out, out_weights=out_weights)

    return run


def _defines(weights: torch.dtype, out: torch.dtype, fp4: bool) -> dict[str, int | str]:
    return {"WEIGHTS_TYPE": constant(weights), "OUT_TYPE": constant(out), "MXFP4_LANES": MX_GROUP // CHUNK * fp4}


def _objections(combination: Combination) -> list[str]:
    return team_objections(combination) if combination.features else []


_EXAMPLE = _TRANSFORMING.spec(INDEX_STEPS._replace(has_heads=True), **_defines(torch.float32, E4M3, fp4=True))
QUANTIZE_QUERY = PortableOp(_quantize_query, (_PLAIN, _EXAMPLE), _objections, features=("rotary", "hadamard", "fp4"))
