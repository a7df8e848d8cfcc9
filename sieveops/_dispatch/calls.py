"""Each op's record of checked arguments.

A backend fills the results, the fields marked `RESULT`, and returns nothing. It is promised that:

- results are allocated, or None where not asked for, and are not all empty;
- every tensor outside a cache has adjacent elements along its last axis; other strides and addresses are arbitrary;
- index tensors, those of a `Batch` too, are int32, except the `slots` of `store` and `gather`;
- `weights` (except `quantize_query`'s), `sink`, `lses` and `merge_topk`'s `scores` are fp32;
- a rope of width 0 is None; a CUDA device is the current one; autograd is not recording.

Index values are unchecked, and K, N, a table's width or a cache's page count may be 0.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache

RESULT = {"written": True}
DEFAULT_SCRATCH_BYTES = 64 << 20


def _result() -> Any:
    return field(default=None, metadata=RESULT)


@dataclass(slots=True)
class StoreCall:
    cache: PagedCache = field(metadata=RESULT)
    values: Tensor
    slots: Tensor
    rope: Tensor | None  # has the dtype of `values`


@dataclass(slots=True)
class GatherCall:
    cache: PagedCache
    slots: Tensor  # [N]
    dtype: torch.dtype
    out: Tensor = _result()  # [N, dim]


@dataclass(slots=True)
class QuantizeQueryCall:
    q: Tensor
    weights: Tensor
    scale: float
    dtype: torch.dtype
    out: Tensor = _result()
    out_weights: Tensor = _result()  # (weights * scale) * the row and head's scale, in fp32 and in that order


@dataclass(slots=True)
class IndexerLogitsCall:
    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch
    out_dtype: torch.dtype
    clean: bool
    out: Tensor = _result()
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES  # the most that temporaries should take


@dataclass(slots=True)
class TopkCall:
    scores: Tensor
    k: int
    lengths: Tensor | None
    column_starts: Tensor | None
    return_scores: bool
    out: Tensor = _result()
    out_scores: Tensor | None = _result()
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES


@dataclass(slots=True)
class IndexerTopkCall:
    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch
    k: int
    return_scores: bool
    max_workspace_bytes: int
    out: Tensor = _result()
    out_scores: Tensor | None = _result()


@dataclass(slots=True)
class SparseAttentionCall:
    q: Tensor
    cache: PagedCache
    indices: Tensor | None
    scale: float
    batch: Batch | None
    q_rope: Tensor | None
    counts: Tensor | None
    sink: Tensor | None
    extra_cache: PagedCache | None
    extra_indices: Tensor | None
    extra_counts: Tensor | None
    extra_batch: Batch | None
    value_dim: int
    batch_invariant: bool
    return_lse: bool
    return_max: bool
    plain_topk: bool
    out: Tensor = _result()
    out_lse: Tensor | None = _result()
    out_max: Tensor | None = _result()


@dataclass(slots=True)
class MergePartialsCall:
    outs: Tensor
    lses: Tensor
    sink: Tensor | None
    out: Tensor = _result()  # may be one of the parts
    out_lse: Tensor = _result()


@dataclass(slots=True)
class MergeTopkCall:
    positions: Tensor
    scores: Tensor
    k: int
    out: Tensor = _result()
    out_scores: Tensor = _result()


@dataclass(slots=True)
class ToSlotsCall:
    positions: Tensor
    batch: Batch
    cache: PagedCache
    out: Tensor = _result()  # may be `positions`


@dataclass(slots=True)
class WindowIndicesCall:
    lengths: Tensor
    window: int
    out: Tensor = _result()


@dataclass(slots=True)
class LocalizeCall:
    positions: Tensor
    rank: int
    world_size: int
    interleave: int
    out: Tensor = _result()  # the owned positions as local ones, in their order, then -1
    out_counts: Tensor = _result()
