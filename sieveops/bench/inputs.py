"""Random inputs for a case, made on the device: one set for each call in a graph."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._data.formats import find_format
from sieveops.bench.case import BLOCK_SIZE, INDEX_DIM, PAGE_SIZE, WINDOW, Case
from sieveops.bench.layer import layer_bytes, make_layers
from sieveops.bench.limit import row_dim, token_bytes
from sieveops.bench.training import make_training_call

COLD_BYTES = 256 << 20
_MAX_CALLS = 256
_MIN_DECODE_CALLS = 4  # so that launching the graph is a small share of a replay
_POOL_BYTES = 4 << 30
_TILE_BYTES = 128 << 20
# Fitted to GLM's picks as LiteDSA reports them: sixteen neighbouring rows cover about 2.5 k keys.
_COMMON_WEIGHT = 3
_ROWS_IN_COMMON = (60, 100)


@dataclass
class Inputs:
    """The arguments of one call. Those that the case's op does not take are None."""

    case: Case
    batch: Batch
    lengths: Tensor  # each row's
    index_q: Any = None
    weights: Any = None
    index_cache: Any = None
    scores: Any = None
    q: Any = None
    cache: Any = None
    positions: Any = None
    slots: Any = None
    layer: Any = None
    training: Any = None
    blocks: Any = None
    window_cache: Any = None
    window_slots: Any = None
    scale: float = 192**-0.5

    @property
    def picks(self) -> dict[str, Any]:
        """The arguments that tell `sparse_attention` what to read."""
        values = {"value_dim": self.case.value_dim} if self.case.value_dim else {}
        if self.case.picks in ("shared", "all"):
            return {"indices": self.positions, "batch": self.batch, **values}
        counts = self.lengths if self.case.picks == "counted" else None
        return {"indices": self.slots, "batch": None, "counts": counts, **values}

    def keys_at(self, positions: Tensor) -> dict[str, Any]:
        """The arguments that give a step's attention its picks, and any window."""
        picked = {"cache": self.cache, "indices": positions, "batch": self.batch}
        if not self.case.window_format:
            return picked
        window = {"cache": self.window_cache, "indices": self.window_slots, "batch": None}
        return window | {f"extra_{name}": value for name, value in picked.items()}


class Pools:
    """Random caches that successive cases share, since filling gigabytes for each would take longer than timing it.

    `compiling_only` gives one call's inputs on small caches, which is all that compiling its kernels takes.
    """

    def __init__(self, device: torch.device, *, compiling_only: bool = False) -> None:
        self.device = device
        self.most_bytes = _TILE_BYTES if compiling_only else _POOL_BYTES
        self.most_calls = 1 if compiling_only or device.type == "cpu" else _MAX_CALLS
        self._planes: dict[bool, tuple[tuple[str, int | None], Tensor]] = {}

    def take(self, format: str, num_pages: int, page_size: int = PAGE_SIZE, dim: int | None = None) -> PagedCache:
        is_index = find_format(format).role == "index"
        held, plane = self._planes.pop(is_index, (None, None))
        if plane is None or held != (format, dim) or plane.shape[1] != page_size or len(plane) < num_pages:
            plane = None  # frees it before its successor is allocated
            plane = _random_plane(format, num_pages, page_size, self.device, dim)
        self._planes[is_index] = ((format, dim), plane)
        return PagedCache(format, plane[:num_pages])


def make_inputs(case: Case, pools: Pools) -> list[Inputs]:
    device, calls = pools.device, min(_count_calls(case), pools.most_calls)
    seq_lens = torch.tensor(case.seq_lens, dtype=torch.int64 if case.int64_lengths else torch.int32, device=device)
    lengths = Batch.causal(seq_lens, seq_lens[:, None]).row_lengths(case.rows)
    tables, num_pages = _shuffled_tables(case, calls, pools)
    sets = [Inputs(case, Batch.causal(seq_lens, table, max_length=case.max_length), lengths) for table in tables]

    def deal(**stacks: Any) -> None:
        for name, stack in stacks.items():
            for inputs, value in zip(sets, stack, strict=True):
                setattr(inputs, name, value)

    index_shape = (calls, case.rows, case.index_heads)
    if case.op == "topk":
        deal(scores=_scores(case.scores, (calls, case.rows, case.context), device))
    if case.op == "layer":
        deal(layer=make_layers(case, calls, device))
    if case.trains:
        deal(training=[make_training_call(case, each.int(), Inputs.scale) for each in _positions(case, calls, lengths)])
    if case.op == "quantize_query":
        deal(index_q=_normal((*index_shape, INDEX_DIM), device), weights=torch.randn(index_shape, device=device))
    if case.scores_keys:
        weights = torch.randn(index_shape, device=device)
        if case.scores == "random":
            index_cache = pools.take(case.index_format, num_pages, case.page_size)
        else:
            index_cache, weights = _patterned_keys(case, tables, num_pages), weights.abs()
        index_q = _normal((*index_shape, INDEX_DIM), device).to(E4M3)
        deal(index_q=index_q, weights=weights, index_cache=[index_cache] * calls)
    if case.within:
        draws = torch.rand((calls, case.rows, case.context // BLOCK_SIZE), device=device)
        deal(blocks=draws.topk(case.within).indices.sort().values.int())
    if case.window_format:
        window = PagedCache(case.window_format, _random_plane(case.window_format, calls * case.rows, WINDOW, device))
        slots = torch.arange(window.num_slots, dtype=torch.int32, device=device).view(calls, case.rows, WINDOW)
        deal(window_cache=[window] * calls, window_slots=slots)
    if case.packed:
        deal(
            index_cache=[PagedCache("fp8_index_split", *packed_keys(inputs)) for inputs in sets],
            batch=[Batch(lengths, max_length=case.context)] * calls,
        )
    if case.attends:
        cache = pools.take(case.format, num_pages, case.page_size, case.dim)
        deal(q=_normal((calls, case.rows, case.heads, cache.dim), device), cache=[cache] * calls)
    if case.attends and not case.scores_keys and case.picks != "all":
        positions = _positions(case, calls, lengths)
        columns = (positions // case.page_size).clamp_(min=0).view(calls, case.batch, -1)
        slots = tables.gather(2, columns).view_as(positions) * case.page_size + positions % case.page_size
        deal(positions=positions.int(), slots=slots.int().masked_fill_(positions < 0, -1))
    if case.cast:
        name, dtype = case.cast
        for holder in (inputs.batch if name == "block_table" else inputs for inputs in sets):
            setattr(holder, name, getattr(holder, name).to(dtype))
    return sets


def packed_keys(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The one request's index keys `[S, dim]` and scales `[S]`, in position order."""
    if inputs.batch.block_table is None:
        return inputs.index_cache.planes
    fields, pages = inputs.index_cache.fields, inputs.batch.block_table[0]
    return fields.values[pages].view(E4M3).flatten(0, 1), fields.scales[pages].view(torch.float32).flatten()


def split_off_longest(inputs: Inputs) -> list[Inputs]:
    """The first request and the others, of one row each, as the inputs of two calls."""
    case, whole, parts = inputs.case, inputs.batch, []
    assert whole.block_table is not None
    for rows, bound in ((slice(0, 1), case.longest), (slice(1, None), case.context)):
        by_row = {name: getattr(inputs, name) for name in ("lengths", "index_q", "weights", "q")}
        sliced = {name: value[rows] for name, value in by_row.items() if value is not None}
        batch = Batch.causal(whole.lengths[rows], whole.block_table[rows], max_length=bound)
        parts.append(replace(inputs, batch=batch, **sliced))
    return parts


def _count_calls(case: Case) -> int:
    if case.is_prefill:
        return 1
    read = 4 * case.rows * case.context if case.op == "topk" else 0
    read += sum(layer_bytes(case)) if case.op == "layer" else 0
    read += 2 * case.rows * case.index_heads * INDEX_DIM if case.op == "quantize_query" else 0
    read += sum(case.seq_lens) * token_bytes(case.index_format) if case.scores_keys else 0
    keys = sum(case.seq_lens) if case.picks == "all" else case.rows * case.k
    read += keys * token_bytes(case.format, case.dim) if case.attends else 0
    return min(max(math.ceil(COLD_BYTES / read), _MIN_DECODE_CALLS), _MAX_CALLS)


def _shuffled_tables(case: Case, calls: int, pools: Pools) -> tuple[Tensor, int]:
    """Block tables `[calls, B, pages]` and the pages that they cover. A page recurs only when a pool is used up."""
    device = pools.device
    counts = torch.tensor([math.ceil(length / case.page_size) for length in case.seq_lens] * calls)
    page_bytes = case.page_size * max(token_bytes(case.format), token_bytes(Case.format))
    num_pages = min(int(counts.sum()), pools.most_bytes // page_bytes)
    firsts = (counts.cumsum(0) - counts).to(device).view(calls, case.batch, 1)
    columns = torch.arange(math.ceil(case.max_length / case.page_size), device=device)
    return torch.randperm(num_pages, dtype=torch.int32, device=device)[(firsts + columns) % num_pages], num_pages


def _positions(case: Case, calls: int, lengths: Tensor) -> Tensor:
    """int64 `[calls, rows, k]`."""
    device, shape = lengths.device, (calls, case.rows, case.context)
    if case.picks in ("leading", "counted", "scattered"):
        leading = torch.arange(case.k, device=device).repeat(calls, case.rows, 1)
        if case.picks == "scattered":
            leading = torch.rand(leading.shape, device=device).argsort()
        return leading.masked_fill_(leading >= lengths[:, None], -1)
    draws = torch.randn(shape, device=device)
    if case.picks == "shared":
        fewest, most = _ROWS_IN_COMMON
        ends = torch.randint(fewest, most + 1, (case.rows // fewest + 1,)).cumsum(0).tolist()
        for run in draws.tensor_split(ends, 1):
            run.add_(torch.randn((calls, 1, case.context), device=device), alpha=_COMMON_WEIGHT)
    draws.masked_fill_(torch.arange(case.context, device=device) >= lengths[:, None], -torch.inf)
    if case.picks == "contended":
        draws[..., 0] = torch.inf
    positions = draws.topk(case.k).indices
    if case.picks == "half_empty":
        positions[..., case.k // 2 :] = -1
    return positions.sort().values if case.picks == "shared" else positions


def _normal(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _random_plane(format: str, num_pages: int, page_size: int, device: torch.device, dim: int | None = None) -> Tensor:
    """Repeats a random tile. It is written without `store`, so that a broken backend cannot spoil the inputs."""
    tile_pages = min(num_pages, _TILE_BYTES // (page_size * token_bytes(format)))
    tile = PagedCache.zeros(format, tile_pages, page_size, dim=row_dim(format, dim), device=device)
    layout, fields = tile.layout, tile.fields
    for field, view in ((layout.values, fields.values), (layout.rope, fields.rope)):
        if field is None or view is None:
            continue
        if field.element.bits < 8:
            view.random_(256)
        else:
            view.copy_(_normal((tile_pages, page_size, field.count), device).to(field.dtype).view(view.dtype))
    if layout.scales is not None and fields.scales is not None:
        alike = layout.write_group // layout.group
        exponents = torch.randint(126, 128, (tile_pages, page_size, layout.scales.count // alike), device=device)
        exponents = exponents.repeat_interleave(alike, 2)
        is_exponent = layout.scales.dtype == torch.uint8
        scales = exponents.byte() if is_exponent else (exponents - 127.0).exp2().to(layout.scales.dtype)
        fields.scales.copy_(scales.view(torch.uint8))
    source = tile.planes[0]
    plane = source.new_empty((num_pages, *source.shape[1:]))
    for part in plane.split(tile_pages):
        part.copy_(source[: len(part)])
    return plane


def _scores(pattern: str, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """All patterns but "random" are positive, so that they can also serve as key scales."""
    if pattern == "random":
        return torch.randn(shape, device=device)
    draws = torch.rand(shape, device=device)
    if pattern == "clustered":
        return 1 + (draws * shape[-1]).floor() * 2.0**-23
    if pattern == "tied":
        return torch.where(draws < 0.01, 2 + draws, 1.0)
    rising = 1 + torch.arange(shape[-1], device=device) + draws / 2
    return rising if pattern == "sorted" else rising.flip(-1)


def _patterned_keys(case: Case, tables: Tensor, num_pages: int) -> PagedCache:
    """One key at every position, scaled so that with positive weights each row's logits follow the pattern."""
    device = tables.device
    cache = PagedCache.zeros("fp8_index", num_pages, PAGE_SIZE, device=device)
    cache.fields.values.copy_(_normal((INDEX_DIM,), device).to(E4M3).view(torch.uint8))
    scales = _scores(case.scores, (len(tables), case.batch, tables.shape[2] * PAGE_SIZE), device)
    assert cache.fields.scales is not None
    cache.fields.scales[tables.flatten()] = scales.view(torch.uint8).view(-1, PAGE_SIZE, 4)
    return cache
