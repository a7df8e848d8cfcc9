"""What every op means, in plain float64 PyTorch. It shares no code with any backend.

Each function takes its op's mathematical arguments. It works on a CUDA device where the tensors are there, and on
the CPU otherwise. `rows=` restricts the costly ones to some query rows, so that they serve at benchmark sizes.
`sieveops.conformance.compare` holds results against what they return.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf
from torch.utils import _pytree as pytree

from sieveops._conformance.oracle_bytes import E4M3, quantize, read_rows, scale_of, write_rows
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache

Rows = Sequence[int] | Tensor | None
_INT32_MAX = 2**31 - 1
_CHUNK_ELEMENTS = {"cuda": 1 << 24, "cpu": 1 << 21}


class Logits(NamedTuple):
    """`values` is -inf where a row does not see; `magnitudes` is `sum_h |w| sum_d |q k|`."""

    values: Tensor
    magnitudes: Tensor
    seen: Tensor
    lengths: Tensor


class Attention(NamedTuple):
    """`magnitudes` is `sum p |v|`. `rounded` holds the results with keys rounded to q's dtype, where those differ."""

    out: Tensor
    lse: Tensor
    max: Tensor
    magnitudes: Tensor
    rounded: tuple["Attention", ...] = ()


def reachable(*trees: Any) -> Any:
    """Tensors, caches and batches, moved to the CPU unless their device has float64."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor if tensor.is_cuda else tensor.cpu(), trees)


def store(cache: PagedCache, values: Tensor, slots: Tensor, *, rope: Tensor | None = None) -> None:
    """Writes the bytes that every backend must write."""
    local, values, slots, rope = reachable(cache, values, slots, rope)
    write_rows(local, _joined(values, rope), slots)
    if local.device != cache.device:
        for plane, written in zip(cache.planes, local.planes, strict=True):
            plane.copy_(written)


def gather(cache: PagedCache, slots: Tensor) -> Tensor:
    """The stored values, unrounded."""
    return read_rows(*reachable(cache, slots))


def quantize_query(
    q: Tensor, weights: Tensor, *, scale: float = 1.0, dtype: torch.dtype = E4M3
) -> tuple[Tensor, Tensor]:
    q, weights = reachable(q, weights)
    scales = scale_of(q.double(), dtype)
    scaled_weights = weights.float() * torch.tensor(scale, dtype=torch.float32, device=q.device)
    return quantize(q.double(), scales, dtype), scaled_weights * scales[..., 0].float()


def indexer_logits(q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, *, rows: Rows = None) -> Logits:
    q, weights, cache, batch = reachable(q, weights, cache, batch)
    chosen, sight = _row_numbers(rows, q), _Sight(batch, cache, len(q))
    lengths = sight.lengths[chosen]
    values = torch.full((len(chosen), sight.width), -inf, dtype=torch.float64, device=q.device)
    magnitudes, seen = torch.zeros_like(values), torch.zeros_like(values, dtype=torch.bool)
    longest = _largest(lengths)
    for part in _chunks(len(chosen), longest * max(q.shape[1:]), q.device):
        these, length = chosen[part], _largest(lengths[part])
        slots = sight.slots(these, torch.arange(length, device=q.device).expand(len(these), length))
        keys = read_rows(cache, slots).transpose(1, 2)
        queries = q.view(torch.uint8)[these].view(E4M3) if q.dtype == E4M3 else q[these]
        queries, weight = queries.float().double(), weights[these, None].double()
        seen[part, :length] = slots >= 0
        values[part, :length] = (weight @ (queries @ keys).relu())[:, 0].where(slots >= 0, -inf)
        magnitudes[part, :length] = (weight.abs() @ queries.abs() @ keys.abs())[:, 0]
    return Logits(values, magnitudes, seen, lengths)


def topk(
    scores: Tensor, k: int, *, lengths: Tensor | None = None, column_starts: Tensor | None = None, rows: Rows = None
) -> tuple[Tensor, Tensor]:
    """The positions and their scores."""
    scores, lengths, column_starts = reachable(scores, lengths, column_starts)
    chosen, columns = _row_numbers(rows, scores), torch.arange(scores.shape[1], device=scores.device)
    results = []
    for part in _chunks(len(chosen), len(columns) + k, scores.device):
        these = chosen[part]
        positions = columns.expand(len(these), len(columns))
        if column_starts is not None:
            positions = positions - _saturated(column_starts)[these, None]
        limit = _INT32_MAX if lengths is None else _saturated(lengths)[these, None]
        results.append(_best(positions.where(positions < limit, -1), scores[these], k))
    return torch.cat([each[0] for each in results]), torch.cat([each[1] for each in results])


def indexer_topk(q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, k: int, *, rows: Rows = None) -> Tensor:
    """One right answer. `compare.picks` accepts the others that lie within the margin."""
    return best_of(indexer_logits(q, weights, cache, batch, rows=rows), k)


def best_of(logits: Logits, k: int) -> Tensor:
    """`indexer_topk`'s positions for these logits."""
    is_short = logits.seen.sum(1, keepdim=True) <= k
    return topk(logits.values.masked_fill(is_short & logits.seen, 0), k)[0]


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
    rows: Rows = None,
) -> Attention:
    q, q_rope, sink = reachable(q, q_rope, sink)
    chosen = _row_numbers(rows, q)
    sources = [reachable(cache, indices, counts, batch)]
    if extra_cache is not None:
        sources.append(reachable(extra_cache, extra_indices, extra_counts, extra_batch))
    caches, slots = [each[0] for each in sources], [_attended_slots(len(q), chosen, *each) for each in sources]
    queries = _joined(q[chosen], None if q_rope is None else q_rope[chosen])
    heads, dim = queries.shape[1:]
    valid = torch.cat(slots, 1) >= 0

    def keys_of(part: slice, scale_dtype: torch.dtype) -> Tensor:
        pairs = zip(caches, slots, strict=True)
        return torch.cat([read_rows(source, each[part], scale_dtype)[..., :dim] for source, each in pairs], 1)

    def attend(part: slice, keys: Tensor) -> Attention:
        scores = (queries[part] @ keys.transpose(1, 2) * scale).where(valid[part, None], -inf)
        lse = scores.logsumexp(-1)
        p = ((scores - lse[..., None]).exp() * _sink_share(lse, sink)).where(valid[part, None], 0)
        values = keys[..., : value_dim or min(dim, 512)]
        largest = torch.nn.functional.pad(scores, (0, 1), value=-inf).amax(-1)
        return Attention(p @ values, lse, largest, p @ values.abs())

    pieces = []
    for part in _chunks(len(chosen), valid.shape[1] * max(heads, dim), q.device):
        keys = keys_of(part, torch.float64)
        exact = attend(part, keys)
        roundings = [each.to(q.dtype).double() for each in (keys, keys_of(part, q.dtype))]
        pieces.append([exact, *(exact if each.equal(keys) else attend(part, each) for each in roundings)])
    exact, *rounded = (_concatenated(variant) for variant in zip(*pieces, strict=True))
    return exact._replace(rounded=tuple(each for each in rounded if not each.out.equal(exact.out)))


def merge_partials(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, sink: Tensor | None = None
) -> Attention:
    """`max` is that of the parts' lses."""
    outs, lses, sink = reachable(outs, lses, sink)
    parts, logs = (
        each.double() if isinstance(each, Tensor) else torch.stack(list(each)).double() for each in (outs, lses)
    )
    used = logs.isfinite()
    logs, parts = logs.where(used, -inf), parts.where(used[..., None], 0)
    lse = logs.logsumexp(0)
    shares = ((logs - lse).exp()[..., None] * _sink_share(lse, sink)).where(used[..., None], 0)
    largest = torch.cat([logs, torch.full_like(lse, -inf)[None]]).amax(0)
    return Attention((shares * parts).sum(0), lse, largest, (shares * parts.abs()).sum(0))


def merge_topk(positions: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    positions, scores = (each.transpose(0, 1).flatten(1) for each in reachable(positions, scores))
    positions, order = _saturated(positions).sort(1)
    return _best(positions, scores.gather(1, order), k)


def to_slots(positions: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
    positions, batch = reachable(positions, batch)
    return _Sight(batch, cache, len(positions)).slots(_row_numbers(None, positions), positions).int()


def window_indices(lengths: Tensor, window: int) -> Tensor:
    lengths = _saturated(*reachable(lengths))[:, None]
    positions = (lengths - window).clamp(min=0) + torch.arange(window, device=lengths.device)
    return positions.where(positions < lengths, -1).int()


def localize(positions: Tensor, rank: int, world_size: int, interleave: int) -> tuple[Tensor, Tensor]:
    positions = _saturated(*reachable(positions))
    owned = (positions >= 0) & (positions // interleave % world_size == rank)
    local = positions // (interleave * world_size) * interleave + positions % interleave
    order = (~owned).int().sort(dim=1, stable=True).indices
    return local.where(owned, -1).gather(1, order).int(), owned.sum(1).int()


class _Sight:
    """Which slots the rows of a batch see."""

    def __init__(self, batch: Batch, cache: PagedCache, num_rows: int) -> None:
        self.batch, self.cache = batch, cache
        table, device = batch.block_table, batch.lengths.device
        capacity = cache.num_slots if table is None else table.shape[1] * cache.page_size
        self.width = capacity if batch.max_length is None else batch.max_length
        if batch.cu_seqlens_q is not None:
            bounds = _saturated(batch.cu_seqlens_q).contiguous()
        else:
            count = len(table) if table is not None else len(batch.lengths) if batch.is_causal else 1
            bounds = torch.arange(count + 1, device=device) * (num_rows // max(count, 1))
        rows = torch.arange(num_rows, device=device)
        owners = torch.searchsorted(bounds, rows, right=True) - 1
        owned = (owners >= 0) & (owners < len(bounds) - 1)
        self.requests = owners.where(owned, 0)
        lengths = torch.zeros_like(rows)
        if batch.is_causal:
            rows_after = bounds[owners[owned] + 1] - 1 - rows[owned]
            lengths[owned] = (_saturated(batch.lengths)[owners[owned]] - rows_after) // batch.compress_ratio
        else:
            lengths[owned] = _saturated(batch.lengths)[owned]
        self.lengths = lengths.clamp(0, self.width if table is None else min(self.width, capacity))

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The slots of these rows' positions, and -1 where they do not see."""
        table, page_size = self.batch.block_table, self.cache.page_size
        seen = (positions >= 0) & (positions < self.lengths[rows, None])
        slots = positions.long().where(seen, 0)
        if table is not None and table.numel():
            pages = _saturated(table[self.requests[rows, None], slots // page_size])
            slots = pages * page_size + slots % page_size
        elif self.batch.starts is not None:
            slots = slots + _saturated(self.batch.starts)[rows, None]
        return slots.where(seen & (slots >= 0) & (slots < self.cache.num_slots), -1)


def _attended_slots(
    num_rows: int, rows: Tensor, cache: PagedCache, indices: Tensor | None, counts: Tensor | None, batch: Batch | None
) -> Tensor:
    if batch is None:
        assert indices is not None
        slots = indices[rows].long()
        slots = slots.where((slots >= 0) & (slots < cache.num_slots), -1)
    else:
        sight = _Sight(batch, cache, num_rows)
        everything = torch.arange(_largest(sight.lengths[rows]), device=rows.device)[None]
        slots = sight.slots(rows, everything.expand(len(rows), -1) if indices is None else indices[rows])
    if counts is not None:
        slots = slots.where(torch.arange(slots.shape[1], device=rows.device) < counts[rows, None], -1)
    return slots


def _best(positions: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k by `topk`'s rules. Positions ascend along each row, and a negative one is no candidate."""
    pad = torch.nn.functional.pad
    scores = pad(scores.double().where((positions >= 0) & ~scores.isnan(), -inf), (0, k), value=-inf)
    best = (scores + 0.0).sort(dim=1, descending=True, stable=True).indices[:, :k]  # adding 0 turns -0.0 into 0.0
    scores = scores.gather(1, best)
    positions, order = pad(positions, (0, k)).gather(1, best).where(scores > -inf, 2**40).sort(1)
    return positions.where(positions < 2**40, -1).int(), scores.gather(1, order).float()


def _sink_share(lse: Tensor, sink: Tensor | None) -> Tensor | float:
    return 1.0 if sink is None else (lse - sink.double()).sigmoid()[..., None]


def _concatenated(pieces: Sequence[Attention]) -> Attention:
    out, lse, largest, magnitudes = (torch.cat(each) for each in zip(*(piece[:4] for piece in pieces), strict=True))
    return Attention(out, lse, largest, magnitudes)


def _joined(latent: Tensor, rope: Tensor | None) -> Tensor:
    return latent.double() if rope is None else torch.cat([latent.double(), rope.double()], -1)


def _saturated(indices: Tensor) -> Tensor:
    return indices.long().clamp(-_INT32_MAX - 1, _INT32_MAX)


def _largest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def _row_numbers(rows: Rows, main: Tensor) -> Tensor:
    every = torch.arange(len(main), device=main.device)
    return every if rows is None else every[torch.as_tensor(rows, dtype=torch.long).to(main.device)]


def _chunks(num_rows: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS[device.type] // max(elements_each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(num_rows, 1), step))
