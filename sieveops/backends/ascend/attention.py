"""`sparse_attention` on `npu_sparse_flash_attention` and its quantised form.

Rows go in runs that fit the scratch budget. For each run, every cache and every block of index columns is one launch
on the route that `_routes` chose, and several launches are joined in fp32 by their softmax statistics.

Unless the caller promises plain top-k rows, the vendor sees only slots that we have checked, valid ones first, with no
causal mask. Whether a row is empty always comes from our own count, never from the vendor's results.
"""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.chunks import runs
from sieveops._data.fields import read_field
from sieveops._data.key_source import KeySource
from sieveops._data.ordering import marked_first
from sieveops.backends.ascend import vendor
from sieveops.backends.ascend.chips import LATENT, ROPE, Chip
from sieveops.backends.ascend.routes import HERE, MAX_COLUMNS, MAX_ROPE_FREE_SLOTS, Keys, Route, Wants, choose
from sieveops.backends.torch.attention import finish, zero_if_empty
from sieveops.backends.torch.indices import BYTES_PER_INDEX, RowView
from sieveops.backends.torch.storage import BYTES_PER_ELEMENT, inside, read_rows
from sieveops.dispatch import SparseAttentionCall

_SCRATCH_BYTES = 256 << 20
_NO_MASK, _CAUSAL = 0, 3
_ABSORBED_MLA = 2
_PER_TILE = 2
_LARGEST_SINK = 1e30


class _Part(NamedTuple):
    """Attention over some of the keys. `peak` and `total [rows, H, 1]` are the softmax's max and its sum below that."""

    out: Tensor
    peak: Tensor
    total: Tensor


class _Source:
    """One cache with the arguments that say which of its tokens each row attends to."""

    def __init__(self, call: SparseAttentionCall, chip: Chip, source: KeySource) -> None:
        cache, indices, counts, batch = source
        self._call, self._chip = call, chip
        self._cache, self._indices, self._counts = cache, indices, counts
        self._view = None if batch is None else RowView(batch, cache, len(call.q))
        self._table = None if batch is None else batch.block_table
        limit = cache.num_slots if self._view is None else self._view.limit
        self.columns = limit if indices is None or limit == 0 else indices.shape[1]
        self._block = min(self.columns, MAX_COLUMNS)
        self._width = call.q.shape[2] + (0 if call.q_rope is None else call.q_rope.shape[2])
        self._stored_as_query = cache.layout.values.dtype == call.q.dtype
        self.route = self._choose_route()

    def _choose_route(self) -> Route:
        call, cache = self._call, self._cache
        promised = call.plain_topk and self._table is not None and self._counts is None
        columns = 0 if self._indices is None else self.columns
        keys = Keys(cache.format, cache.dim, cache.page_size, cache._packing == "cache", columns, promised)
        statistics = call.return_lse or call.return_max or call.extra_cache is not None
        route, _ = choose(self._chip, HERE, keys, Wants(call.q.dtype, statistics, call.sink is not None))
        # The vendor reads no more indices than the request has keys, and an index may repeat.
        if route is Route.FLAT and cache.num_slots < self._block:
            return Route.GATHERED
        if cache.layout.rope is None and cache.num_slots > MAX_ROPE_FREE_SLOTS:
            return Route.GATHERED
        return route

    @property
    def row_bytes(self) -> int:
        """The scratch that one query row takes."""
        if self.route is Route.GATHERED:
            element_bytes = 6 if self._stored_as_query else BYTES_PER_ELEMENT
            return self._block * (BYTES_PER_INDEX + (LATENT + ROPE) * element_bytes)
        pages = self._table.shape[1] if self._table is not None and self.route is Route.PROMISED else 0
        return self._block * BYTES_PER_INDEX + pages * 8

    def attend_paged(self, rows: slice, latent: Tensor, rope: Tensor) -> Tensor:
        """The output alone, from one launch on the paged cache."""
        describe = self._promised_requests if self.route is Route.PROMISED else self._whole_cache_request
        indices, empty, requests = describe(rows)
        requests |= {"layout_query": "TND", "layout_kv": "PA_BSND"}
        if self._stored_as_query:
            out = self._launch(latent, rope, *self._planes, indices, **requests)[0]
        else:
            out = self._launch_quantized(latent, rope, indices, **requests)
        return out[:, : latent.shape[1]].masked_fill_(empty[:, None, None], 0)

    def _promised_requests(self, rows: slice) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """One request a row, as in decode. The clamps keep a broken promise from reading out of bounds."""
        assert self._view is not None and self._table is not None and self._indices is not None
        lengths = self._view.lengths[rows]
        requests = {
            "block_table": self._table.index_select(0, self._view.origins[rows]).clamp_(0, self._cache.num_pages - 1),
            "actual_seq_lengths_query": vendor.count_from_one(len(lengths), lengths.device),
            "actual_seq_lengths_kv": lengths,
            "sparse_mode": _CAUSAL,
        }
        if self._call.sink is not None:
            requests["sinks"] = self._call.sink.clamp(-_LARGEST_SINK, _LARGEST_SINK)
        indices = torch.minimum(self._indices[rows], lengths[:, None] - 1).clamp_(min=-1)
        return indices, indices[:, 0] < 0, requests

    def _whole_cache_request(self, rows: slice) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """One request that owns every page in order, so that its positions are slots."""
        slots, counts = self._compacted_slots(rows, slice(0, self.columns))
        cache = self._cache
        # The vendor reads no more indices than the request has keys, so a small cache repeats its last page.
        pages = max(cache.num_pages, -(-self.columns // cache.page_size))
        table = torch.arange(pages, dtype=torch.int32, device=cache.device).clamp_(max=cache.num_pages - 1)
        return slots, counts == 0, {"block_table": table[None], **_one_request(counts, pages * cache.page_size)}

    def parts(self, rows: slice, latent: Tensor, rope: Tensor) -> Iterator[_Part]:
        """The output with its statistics, for each block of columns."""
        heads = latent.shape[1]
        attend = self._attend_flat if self.route is Route.FLAT else self._attend_gathered
        for columns in runs(self.columns, MAX_COLUMNS):
            slots, counts = self._compacted_slots(rows, columns)
            out, peak, total = attend(latent, rope, slots, counts)
            out = out.view(len(slots), -1, LATENT)[:, :heads]
            peak, total = (each.view(len(slots), -1, 1)[:, :heads] for each in (peak, total))
            empty = (counts == 0)[:, None, None]
            yield _Part(out.masked_fill_(empty, 0), peak.masked_fill_(empty, -torch.inf), total.masked_fill_(empty, 0))

    def _compacted_slots(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The slots that the rows attend to, then -1; and how many each row has. Both are int32."""
        ranks = torch.arange(columns.start, columns.stop, dtype=torch.int32, device=self._cache.device)
        indices = ranks.expand(rows.stop - rows.start, -1) if self._indices is None else self._indices[rows, columns]
        if self._view is None:
            slots, valid = indices, inside(indices, self._cache)
        else:
            slots, valid = self._view.translate(rows, indices)
        if self._counts is not None:
            valid = valid & (ranks < self._counts[rows, None])
        slots = torch.where(valid, slots, -1).int()
        return slots.gather(1, marked_first(valid)), valid.sum(1, dtype=torch.int32)

    def _attend_flat(self, latent: Tensor, rope: Tensor, slots: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        keys, key_rope = (plane.flatten(0, 1) for plane in self._planes)
        request = _one_request(counts, len(keys))
        return self._launch(
            latent, rope, keys, key_rope, slots, layout_query="TND", layout_kv="TND", return_softmax_lse=True, **request
        )

    def _attend_gathered(self, latent: Tensor, rope: Tensor, slots: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """One batch entry a row, whose length is its count: no padding is left inside any length."""
        keys, key_rope = self._gather(slots)
        ranks = torch.arange(slots.shape[1], dtype=torch.int32, device=slots.device)
        return self._launch(
            latent,
            rope,
            keys[:, :, None],
            key_rope[:, :, None],
            torch.where(slots >= 0, ranks, -1),
            actual_seq_lengths_query=torch.ones_like(counts),
            actual_seq_lengths_kv=counts,
            layout_query="BSND",
            layout_kv="BSND",
            sparse_mode=_NO_MASK,
            return_softmax_lse=True,
        )

    def _gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The latent and rope parts of the rows at `slots`, in the query's dtype, and zeros at -1."""
        cache, present = self._cache, slots >= 0
        if not self._stored_as_query:
            return _split(read_rows(cache, slots.long(), present, self._width).to(self._call.q.dtype), None)
        slots = slots.clamp(min=0).long()

        def read(field: Tensor | None) -> Tensor:
            return read_field(field, slots).masked_fill_(~present[..., None], 0)

        with_rope = cache.layout.rope is not None and self._width > LATENT
        return _split(read(cache.fields.values), read(cache.fields.rope) if with_rope else None)

    @cached_property
    def _planes(self) -> tuple[Tensor, Tensor]:
        """The cache's latent and rope planes as `[pages, page_size, 1, width]`."""
        values, rope, _, _ = self._cache.fields
        if rope is None:
            rope = values.new_zeros((*values.shape[:2], ROPE))
        return values[:, :, None], rope[:, :, None]

    def _launch(
        self, latent: Tensor, rope: Tensor, keys: Tensor, key_rope: Tensor, indices: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        latent, rope = (vendor.pad_heads(each, self._chip.attention_heads) for each in (latent, rope))
        indices = indices[:, None]
        if options["layout_query"] == "BSND":
            latent, rope, indices = latent[:, None], rope[:, None], indices[:, None]
        options |= {"query_rope": rope, "key_rope": key_rope, "attention_mode": _ABSORBED_MLA}
        return vendor.op(vendor.ATTENTION)(latent, keys, keys, indices, self._call.scale, **options)

    def _launch_quantized(self, latent: Tensor, rope: Tensor, indices: Tensor, **options: Any) -> Tensor:
        cache = self._cache
        query = vendor.pad_heads(torch.cat((latent, rope), 2), self._chip.quantized_attention_heads)
        keys = cache._pages[0][:, :, None].view(cache.layout.values.dtype)
        options |= {"attention_mode": _ABSORBED_MLA, "tile_size": cache.layout.group, "rope_head_dim": ROPE}
        return vendor.op(vendor.QUANTIZED_ATTENTION)(
            query, keys, keys, indices[:, None], self._call.scale, _PER_TILE, _PER_TILE, **options
        )


def _one_request(counts: Tensor, num_keys: int) -> dict[str, Any]:
    """All rows as one request. Visibility is already in the slots, which a causal mask would crop wrongly."""
    return {
        "actual_seq_lengths_query": counts.new_full((1,), len(counts)),
        "actual_seq_lengths_kv": counts.new_full((1,), num_keys),
        "sparse_mode": _NO_MASK,
    }


def _split(first: Tensor, rest: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rows given in one or two pieces, as contiguous latent and rope parts. Rope-free rows get a zero rope."""
    if rest is not None and first.shape[2] != LATENT:
        first, rest = torch.cat((first, rest), 2), None
    if rest is None:
        rest = first[..., LATENT:] if first.shape[2] > LATENT else first.new_zeros((*first.shape[:2], ROPE))
    return first[..., :LATENT].contiguous(), rest.contiguous()


def _join(joined: _Part, part: _Part) -> _Part:
    """Adds a part to a running result, whose `out` is in fp32 and not yet divided by its total."""
    peak = torch.maximum(joined.peak, part.peak)
    shift = zero_if_empty(peak)
    decay, share = (joined.peak - shift).exp_(), (part.peak - shift).exp_().mul_(part.total)
    return _Part(joined.out.mul_(decay).add_(part.out * share), peak, joined.total * decay + share)


def sparse_attention(call: SparseAttentionCall, chip: Chip) -> None:
    num_rows, heads, _ = call.q.shape
    sources = [_Source(call, chip, source) for source in call.sources]
    sources = [source for source in sources if source.columns]
    paged = any(source.route in (Route.PROMISED, Route.PAGED) for source in sources)
    query_bytes = heads * (LATENT + ROPE) * (8 if paged else 20)
    row_bytes = query_bytes + max((source.row_bytes for source in sources), default=0)
    for rows in runs(num_rows, max(_SCRATCH_BYTES // row_bytes, 1)):
        latent, rope = _split(call.q[rows], None if call.q_rope is None else call.q_rope[rows])
        if paged:
            call.out[rows] = sources[0].attend_paged(rows, latent, rope)[..., : call.value_dim]
        else:
            _attend_by_parts(call, sources, rows, latent, rope)


def _attend_by_parts(
    call: SparseAttentionCall, sources: list[_Source], rows: slice, latent: Tensor, rope: Tensor
) -> None:
    parts = (part for source in sources for part in source.parts(rows, latent, rope))
    if call.sink is None and len(sources) == 1 and sources[0].columns <= MAX_COLUMNS:
        out, peak, total = next(parts)
        lse = (peak + total.log())[..., 0]
    else:
        total = latent.new_zeros((*latent.shape[:2], 1), dtype=torch.float32)
        nothing = _Part(total.new_zeros(latent.shape), torch.full_like(total, -torch.inf), total)
        weighted, peak, total = reduce(_join, parts, nothing)
        out, lse = finish(weighted, total, peak, call.sink)
    call.out[rows] = out[..., : call.value_dim]
    if call.out_lse is not None:
        call.out_lse[rows] = lse
    if call.out_max is not None:
        call.out_max[rows] = peak[..., 0]
