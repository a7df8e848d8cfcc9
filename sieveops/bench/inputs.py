"""Random inputs for a case, made on the device: one set for each call in a graph."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._data.formats import find_format
from sieveops.bench.case import INDEX_DIM, PAGE_SIZE, Case

COLD_BYTES = 256 << 20
_MAX_CALLS = 256
_MIN_DECODE_CALLS = 4  # so that launching the graph is a small share of a replay
_POOL_BYTES = 4 << 30
_TILE_BYTES = 128 << 20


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
    scale: float = 192**-0.5


class Pools:
    """Random caches that successive cases share, since filling gigabytes for each would take longer than timing it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._planes: dict[bool, tuple[str, Tensor]] = {}

    def take(self, format: str, num_pages: int) -> PagedCache:
        is_index = format == "fp8_index"
        held, plane = self._planes.pop(is_index, ("", None))
        if plane is None or held != format or len(plane) < num_pages:
            plane = None  # frees it before its successor is allocated
            most = _pool_pages(Case.format if is_index else format)
            plane = _random_plane(format, most if num_pages > most // 16 else num_pages, self.device)
        self._planes[is_index] = (format, plane)
        return PagedCache(format, plane[:num_pages])


def make_inputs(case: Case, pools: Pools) -> list[Inputs]:
    device = pools.device
    calls = 1 if device.type == "cpu" else _count_calls(case)
    seq_lens = torch.tensor(case.seq_lens, dtype=torch.int32, device=device)
    lengths = Batch.causal(seq_lens, seq_lens[:, None]).row_lengths(case.rows)
    tables, num_pages = _shuffled_tables(case, calls, device)
    sets = [Inputs(case, Batch.causal(seq_lens, table, max_length=case.max_length), lengths) for table in tables]

    def deal(**stacks: Any) -> None:
        for name, stack in stacks.items():
            for inputs, value in zip(sets, stack, strict=True):
                setattr(inputs, name, value)

    if case.op == "topk":
        deal(scores=_scores(case.scores, (calls, case.rows, case.context), device))
    if case.scores_keys:
        shape = (calls, case.rows, case.index_heads)
        weights = torch.randn(shape, device=device)
        if case.scores == "random":
            index_cache = pools.take("fp8_index", num_pages)
        else:
            index_cache, weights = _patterned_keys(case, tables, num_pages), weights.abs()
        deal(index_q=_normal((*shape, INDEX_DIM), device).to(E4M3), weights=weights, index_cache=[index_cache] * calls)
    if case.packed:
        deal(
            index_cache=[PagedCache("fp8_index_split", *packed_keys(inputs)) for inputs in sets],
            batch=[Batch(lengths, max_length=case.context)] * calls,
        )
    if case.attends:
        cache = pools.take(case.format, num_pages)
        deal(q=_normal((calls, case.rows, case.heads, cache.dim), device), cache=[cache] * calls)
    if case.op == "attention":
        draws = torch.rand((calls, case.rows, case.context), device=device)
        draws.masked_fill_(torch.arange(case.context, device=device) >= lengths[:, None], -1)
        positions = draws.topk(case.k).indices
        pages = tables.gather(2, (positions // PAGE_SIZE).view(calls, case.batch, -1)).view_as(positions)
        deal(positions=positions.int(), slots=(pages * PAGE_SIZE + positions % PAGE_SIZE).int())
    return sets


def packed_keys(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The one request's index keys `[S, dim]` and scales `[S]`, in position order."""
    if inputs.batch.block_table is None:
        return inputs.index_cache.planes
    fields, pages = inputs.index_cache.fields, inputs.batch.block_table[0]
    return fields.values[pages].view(E4M3).flatten(0, 1), fields.scales[pages].view(torch.float32).flatten()


def _dim(format: str) -> int:
    return (find_format(format).dims or (576,))[0]


def _token_bytes(format: str) -> int:
    return find_format(format).layout(_dim(format)).bytes_per_token


def _pool_pages(format: str) -> int:
    return _POOL_BYTES // (PAGE_SIZE * _token_bytes(format))


def _count_calls(case: Case) -> int:
    if case.is_prefill:
        return 1
    read = 4 * case.rows * case.context if case.op == "topk" else 0
    read += sum(case.seq_lens) * _token_bytes("fp8_index") if case.scores_keys else 0
    read += case.rows * case.k * _token_bytes(case.format) if case.attends else 0
    return min(max(math.ceil(COLD_BYTES / read), _MIN_DECODE_CALLS), _MAX_CALLS)


def _shuffled_tables(case: Case, calls: int, device: torch.device) -> tuple[Tensor, int]:
    """Block tables `[calls, B, pages]` and the pages that they cover. A page recurs only when a pool is used up."""
    counts = torch.tensor([math.ceil(length / PAGE_SIZE) for length in case.seq_lens] * calls)
    num_pages = min(int(counts.sum()), _pool_pages(case.format), _pool_pages(Case.format))
    firsts = (counts.cumsum(0) - counts).to(device).view(calls, case.batch, 1)
    columns = torch.arange(math.ceil(case.max_length / PAGE_SIZE), device=device)
    return torch.randperm(num_pages, dtype=torch.int32, device=device)[(firsts + columns) % num_pages], num_pages


def _normal(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _random_plane(format: str, num_pages: int, device: torch.device) -> Tensor:
    """Repeats a random tile. It is written without `store`, so that a broken backend cannot spoil the inputs."""
    tile_pages = min(num_pages, _TILE_BYTES // (PAGE_SIZE * _token_bytes(format)))
    tile = PagedCache.zeros(format, tile_pages, PAGE_SIZE, dim=_dim(format), device=device)
    layout, fields = tile.layout, tile.fields
    for field, view in ((layout.values, fields.values), (layout.rope, fields.rope)):
        if field is not None and view is not None:
            view.copy_(_normal((tile_pages, PAGE_SIZE, field.count), device).to(field.dtype).view(view.dtype))
    if layout.scales is not None and fields.scales is not None:
        exponents = torch.randint(126, 128, (tile_pages, PAGE_SIZE, layout.scales.count), device=device)
        scales = exponents.byte() if layout.scales.dtype == torch.uint8 else (exponents << 23).int()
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
