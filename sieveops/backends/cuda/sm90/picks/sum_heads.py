"""`indexer_scores` and `attention_target`, which share sum_heads.cu."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._ops.attention_target import AttentionTargetCall
from sieveops._ops.indexer_scores import IndexerScoresCall
from sieveops.backends.cuda.codec import constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.launch import aligned, load
from sieveops.backends.cuda.params import F32, I64, POINTER, Struct
from sieveops.backends.cuda.sm90.picks.picked import DTYPES, PICKED, SLAB_BYTES, TILE, view_picked

_PARAMS = Struct(
    "Params", picked=PICKED, by_head=POINTER, by_head_stride=I64, out=POINTER, out_stride=I64, scale_log2=F32
)


class _Design(NamedTuple):
    is_target: bool
    head_tiles: int
    warpgroups: int
    stages: int

    @property
    def storage_bytes(self) -> int:
        return self.warpgroups * self.stages * SLAB_BYTES + 1024

    def spec(self, dtype: torch.dtype) -> KernelSpec:
        sizes = {name.upper(): value for name, value in self._asdict().items()}
        defines = {"OPERAND": constant(dtype), **sizes, "STORAGE_BYTES": self.storage_bytes}
        return KernelSpec("sm90/picks/sum_heads.cu", "sum_heads", _PARAMS, tuple(defines.items()), ("HGMMA",))

    def launch(self, q: Tensor, keys: Tensor, indices: Tensor, by_head: Tensor, out: Tensor, scale: float = 1) -> None:
        q, keys = aligned(q), aligned(keys)
        params = _PARAMS.fill(
            picked=view_picked(q, keys, indices),
            by_head=by_head.data_ptr(),
            by_head_stride=by_head.stride(0),
            out=out.data_ptr(),
            out_stride=out.stride(0),
            scale_log2=scale * math.log2(math.e),
        )
        shared_bytes = self.storage_bytes + -(-q.shape[2] // TILE) * self.head_tiles * SLAB_BYTES
        load(self.spec(q.dtype), q.get_device()).launch((len(q), 1, 1), 128 * self.warpgroups, shared_bytes, params)


# Each has the deepest rings that fit an SM beside its widest queries. The indexer's are small enough for three blocks.
_SCORES = _Design(is_target=False, head_tiles=1, warpgroups=1, stages=6)
_TARGETS = (
    _Design(is_target=True, head_tiles=1, warpgroups=4, stages=4),
    _Design(is_target=True, head_tiles=2, warpgroups=3, stages=3),
)


def indexer_scores(call: IndexerScoresCall) -> None:
    _SCORES.launch(call.q, call.keys, call.indices, call.weights, call.out)


def attention_target(call: AttentionTargetCall) -> None:
    _TARGETS[call.q.shape[1] > TILE].launch(call.q, call.kv, call.indices, call.lse, call.out, call.scale)


def variants(*, is_target: bool) -> Iterator[KernelSpec]:
    return (design.spec(dtype) for design in (_TARGETS if is_target else (_SCORES,)) for dtype in DTYPES)
