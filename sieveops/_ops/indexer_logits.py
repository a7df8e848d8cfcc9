"""`indexer_logits`: scores every cached token."""

from typing import Any, Protocol

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.elements import E4M3
from sieveops._data.tensors import as_float32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import DEFAULT_SCRATCH_BYTES, Record, record, result, setting
from sieveops._ops.op import Op, cache_traits, is_plain_causal, rows_per_request, size_class
from sieveops._ops.sample import Sample, floats

QUERY_DTYPES = (E4M3, torch.int8, *check.FLOATS)


@record("indexer_logits")
class IndexerLogitsCall(Record):
    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch
    out_dtype: torch.dtype = torch.float32
    clean: bool = setting(default=True)
    out: Tensor = result()
    scratch_bytes: int = setting(default=DEFAULT_SCRATCH_BYTES)  # the most that temporaries should take


def indexer_logits(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    *,
    out_dtype: torch.dtype = torch.float32,
    clean: bool = True,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`logits[t, p] = sum_h weights[t, h] * relu(q[t, h] . key(t, p))`, as `[T, max_length]`.

    On each of our own backends a logit's bits depend only on its query row, weights and key.

    Args:
        q: `[T, H, dim]` in fp8, int8 or a float type. It is taken as given, never quantised.
        weights: `[T, H]`; they may be negative.
        out_dtype: fp32, bf16, or fp16, which saturates.
        clean: whether cells that a row does not see are -inf. Without it, those past the row's length are
            unspecified, and the cost follows the lengths.
    """
    call = IndexerLogitsCall(q=q, weights=weights, cache=cache, batch=batch, out_dtype=out_dtype, clean=clean, out=out)  # type: ignore[arg-type]
    INDEXER_LOGITS(call, backend)
    return call.out


class Scoring(Protocol):
    """The arguments that the indexer's ops share."""

    q: Tensor
    weights: Tensor
    cache: PagedCache
    batch: Batch


def check_scoring(call: Scoring) -> int:
    """Returns the number of rows."""
    rows, heads, dim = check.tensor("q", call.q, "THD", QUERY_DTYPES)
    device = call.q.device
    check.shaped("weights", call.weights, (rows, heads), check.FLOATS, device)
    check_cache("cache", call.cache, device)
    if dim != call.cache.dim:
        check.wrong_width("q", (call.cache.dim,), call.cache.format, dim)
    if heads == 0:
        raise ValueError(f"q must have at least one head, got shape {list(call.q.shape)}")
    check_batch("batch", call.batch, rows, device)
    return rows


def describe_scoring(op: str, call: Scoring, hardware: Hardware, out_dtype: torch.dtype, k: int) -> Combination:
    rows, heads, dim = call.q.shape
    batch = call.batch
    return Combination(
        op,
        hardware,
        call.q.dtype,
        out_dtype,
        cache_traits(call.cache, batch),
        heads=heads,
        dim=dim,
        k=k,
        rows=size_class(rows),
        rows_per_request=rows_per_request(batch, rows),
        causal=is_plain_causal(batch),
    )


def normalize_scoring(call: Scoring) -> None:
    call.q, call.weights, call.batch = unit_stride(call.q), as_float32(call.weights), call.batch._normalized()


def sample_scoring(sample: Sample) -> dict[str, Any]:
    q = floats(sample.rows, sample.heads, sample.dim, dtype=sample.index_query_dtype)
    return {"q": q, "weights": floats(sample.rows, sample.heads), "cache": sample.cache, "batch": sample.batch}


class _IndexerLogits(Op[IndexerLogitsCall]):
    serves_indexer = True

    def check(self, call: IndexerLogitsCall) -> Tensor:
        rows = check_scoring(call)
        check.dtype("out_dtype", call.out_dtype, check.FLOATS)
        if call.out is not None:
            check.output(call.out, (rows, call.batch.width(call.cache)), call.out_dtype, call.q.device)
        return call.q

    def describe(self, call: IndexerLogitsCall, hardware: Hardware) -> Combination:
        return describe_scoring(self.name, call, hardware, call.out_dtype, 0)

    def allocate(self, call: IndexerLogitsCall) -> None:
        if call.out is None:
            call.out = call.q.new_empty((call.q.shape[0], call.batch.width(call.cache)), dtype=call.out_dtype)

    def normalize(self, call: IndexerLogitsCall) -> None:
        normalize_scoring(call)

    def sample(self, sample: Sample) -> dict[str, Any]:
        return sample_scoring(sample)


INDEXER_LOGITS = _IndexerLogits(IndexerLogitsCall, indexer_logits)
