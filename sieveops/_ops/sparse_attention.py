"""`sparse_attention`: attends to the chosen tokens."""

from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache, check_cache
from sieveops._data.key_source import KeySource
from sieveops._data.tensors import as_float32, as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._dispatch.record import Record, feature, record, result, setting
from sieveops._ops.op import Op, cache_traits, is_plain_causal, rows_per_request, size_class
from sieveops._ops.sample import Sample, floats, ints

_MAX_DEFAULT_VALUE_DIM = 512


@record("sparse_attention")
class SparseAttentionCall(Record):
    q: Tensor
    cache: PagedCache
    indices: Tensor | None = feature("no_indices", when=lambda call: any(each.indices is None for each in call.sources))
    scale: float
    batch: Batch | None
    q_rope: Tensor | None = None
    counts: Tensor | None = None
    sink: Tensor | None = None
    extra_cache: PagedCache | None = None
    extra_indices: Tensor | None = feature("extra_cache", default=None)
    extra_counts: Tensor | None = feature("counts", default=None)
    extra_batch: Batch | None = feature("extra_cache", default=None)
    value_dim: int = feature("value_dim", default=None, when=lambda call: call.value_dim != _usual_value_dim(call))
    batch_invariant: bool = False
    return_lse: bool = False
    return_max: bool = False
    plain_topk: bool = setting(default=False)
    out: Tensor = result()
    out_lse: Tensor | None = result()
    out_max: Tensor | None = result()
    is_partial: bool = setting(default=False)  # `dcp`'s: the lse only weighs a merge, so its last bits do not matter

    @property
    def dim(self) -> int:
        """The width of a query with its rope."""
        return self.q.shape[2] + (0 if self.q_rope is None else self.q_rope.shape[2])

    @property
    def sources(self) -> list[KeySource]:
        """The cache's keys, and then any extra cache's."""
        sources = [KeySource(self.cache, self.indices, self.counts, self.batch)]
        if self.extra_cache is not None:
            sources.append(KeySource(self.extra_cache, self.extra_indices, self.extra_counts, self.extra_batch))
        return sources


def _usual_value_dim(call: SparseAttentionCall) -> int:
    return min(call.dim, _MAX_DEFAULT_VALUE_DIM)


def sparse_attention(
    q: Tensor,
    cache: PagedCache,
    indices: Tensor | None,
    scale: float,
    *,
    batch: Batch | None,
    q_rope: Tensor | None = None,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    extra_cache: PagedCache | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    extra_batch: Batch | None = None,
    value_dim: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    plain_topk: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Softmax attention over chosen rows of one shared KV head (absorbed MLA).

    The key is the whole cache row and the value its first `value_dim` entries. An index that is negative, out of
    range, not seen by its row, or in a column at or past `counts[t]` is ignored; a repeated one counts twice. A row
    with nothing to attend to gives out = 0 and lse = max = -inf.

    Args:
        q: `[T, H, dim]` in bf16, fp16 or fp32, or its latent part with `q_rope [T, H, r]` apart. A 512-wide query
            ignores the rope of a format with 512 values and a rope.
        indices: `[T, K]`: positions with a `batch`, slots with `batch=None`. None means all that the row sees.
        scale: multiplies the scores.
        sink: `[H]`. It scales the output by `1 / (1 + exp(sink - lse))`, so give none to partials that will be merged.
        extra_cache: a second cache in the same softmax; the other `extra_` arguments follow the same rules.
        value_dim: by default `min(dim, 512)`.
        batch_invariant: makes a row's bits independent of the other rows and of the batch's shape.
        plain_topk: a promise that `indices` is what `indexer_topk` gave for this causal batch: min(K, length) valid
            positions first, then -1. It changes no result, and lets Ascend A5 skip a gather.

    Returns:
        `out [T, H, value_dim]` in q's dtype; then, as asked, `lse` and `max [T, H]` of the scaled scores in fp32 and
        natural log, without the sink.
    """
    call = SparseAttentionCall(
        q=q,
        cache=cache,
        indices=indices,
        scale=scale,
        batch=batch,
        q_rope=q_rope,
        counts=counts,
        sink=sink,
        extra_cache=extra_cache,
        extra_indices=extra_indices,
        extra_counts=extra_counts,
        extra_batch=extra_batch,
        value_dim=value_dim,  # type: ignore[arg-type]
        batch_invariant=batch_invariant,
        return_lse=return_lse,
        return_max=return_max,
        plain_topk=plain_topk,
        out=out,  # type: ignore[arg-type]
    )
    SPARSE_ATTENTION(call, backend)
    if return_lse:
        return (call.out, call.out_lse, call.out_max) if return_max else (call.out, call.out_lse)
    return (call.out, call.out_max) if return_max else call.out


def _check_keys(prefix: str, source: KeySource, rows: int, width: int, device: torch.device) -> None:
    cache, indices, counts, batch = source
    check_cache(f"{prefix}cache", cache, device)
    if width != cache.dim and width not in cache.layout.widths:
        check.wrong_width(f"q, with any q_rope, against {prefix}cache", cache.layout.widths, cache.format, width)
    if batch is not None:
        check_batch(f"{prefix}batch", batch, rows, device)
    if indices is None:
        if batch is None:
            raise ValueError(
                f"{prefix}indices=None means all that a row sees, so {prefix}batch must be a Batch, got None"
            )
    elif check.tensor(f"{prefix}indices", indices, "TK", check.INDICES, device)[0] != rows:
        raise ValueError(f"{prefix}indices must have {rows} rows like q, got shape {list(indices.shape)}")
    if counts is not None:
        check.shaped(f"{prefix}counts", counts, (rows,), check.INDICES, device)


class _SparseAttention(Op[SparseAttentionCall]):
    def check(self, call: SparseAttentionCall) -> Tensor:
        q = call.q
        rows, heads, width = check.tensor("q", q, "THD", check.FLOATS)
        device = q.device
        if call.q_rope is not None:
            rope_width = check.tensor("q_rope", call.q_rope, "THr", (q.dtype,), device)[2]
            check.shaped("q_rope", call.q_rope, (rows, heads, rope_width), (q.dtype,), device)
            width += rope_width
            if rope_width == 0:
                call.q_rope = None
        for prefix, source in zip(("", "extra_"), call.sources, strict=False):
            _check_keys(prefix, source, rows, width, device)
        extras = (call.extra_indices, call.extra_counts, call.extra_batch)
        if call.extra_cache is None and any(each is not None for each in extras):
            raise ValueError("extra_indices, extra_counts and extra_batch need an extra_cache, got None")
        call.scale = check.finite("scale", call.scale)
        if call.sink is not None:
            check.shaped("sink", call.sink, (heads,), check.FLOATS, device)
        if call.value_dim is None:
            call.value_dim = _usual_value_dim(call)
        else:
            call.value_dim = check.integer("value_dim", call.value_dim, 1, width)
        if call.out is not None:
            check.output(call.out, (rows, heads, call.value_dim), q.dtype, device)
        return q

    def describe(self, call: SparseAttentionCall, hardware: Hardware) -> Combination:
        rows, heads, _ = call.q.shape
        extra = None if call.extra_cache is None else cache_traits(call.extra_cache, call.extra_batch)
        return Combination(
            self.name,
            hardware,
            call.q.dtype,
            call.q.dtype,
            cache_traits(call.cache, call.batch),
            extra,
            heads=heads,
            dim=call.dim,
            value_dim=call.value_dim,
            k=0 if call.indices is None else call.indices.shape[1],
            rows="any" if call.batch_invariant else size_class(rows),
            rows_per_request=0 if call.batch_invariant else rows_per_request(call.batch, rows),
            causal=is_plain_causal(call.batch),
            plain_topk=bool(call.plain_topk),
        )

    def allocate(self, call: SparseAttentionCall) -> None:
        rows, heads, _ = call.q.shape
        if call.out is None:
            call.out = call.q.new_empty(rows, heads, call.value_dim)
        if call.return_lse and call.out_lse is None:
            call.out_lse = call.q.new_empty(rows, heads, dtype=torch.float32)
        if call.return_max and call.out_max is None:
            call.out_max = call.q.new_empty(rows, heads, dtype=torch.float32)

    def normalize(self, call: SparseAttentionCall) -> None:
        call.q = unit_stride(call.q)
        if call.q_rope is not None:
            call.q_rope = unit_stride(call.q_rope)
        if call.sink is not None:
            call.sink = as_float32(call.sink)
        call.indices, call.counts, call.batch = _normalize_keys(call.indices, call.counts, call.batch)
        if call.extra_cache is not None:
            extras = _normalize_keys(call.extra_indices, call.extra_counts, call.extra_batch)
            call.extra_indices, call.extra_counts, call.extra_batch = extras

    def sample(self, sample: Sample) -> dict[str, Any]:
        q = floats(sample.rows, sample.heads, sample.dim, dtype=sample.activation_dtype)
        keys = {"cache": sample.cache, "indices": ints(sample.rows, sample.k), "batch": sample.batch}
        return {"q": q, **keys, "scale": sample.dim**-0.5}


def _normalize_keys(
    indices: Tensor | None, counts: Tensor | None, batch: Batch | None
) -> tuple[Tensor | None, Tensor | None, Batch | None]:
    return (
        None if indices is None else as_int32(indices),
        None if counts is None else as_int32(counts),
        None if batch is None else batch._normalized(),
    )


SPARSE_ATTENTION = _SparseAttention(SparseAttentionCall, sparse_attention)
