"""DeepGEMM, SGLang's top-k and FlashMLA at their best: schedules, padding and packed copies stay outside the timing."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import sieveops as so
from sieveops._data.batch import Batch
from sieveops.backends.vendor.deep_gemm import score_packed, score_paged
from sieveops.backends.vendor.flash_mla import HEAD_STEP, VALUE_DIM, legacy_options
from sieveops.bench.case import PAGE_SIZE, Case
from sieveops.bench.contender import Contender, from_function
from sieveops.bench.inputs import Inputs, packed_keys
from sieveops.bench.libraries import DEEP_GEMM, FLASH_MLA, SGLANG, VLLM_FLASH_MLA, is_loaded, load

TORCH_TOPK = "torch.topk"
_VLLM_FEW_HEADS = (8, 16, 32)


def find_peers(case: Case) -> dict[str, Contender]:
    """Every way in which the libraries that are here do the case's work, by their names."""
    if not case.has_peer or case.baseline:
        return {}
    ways = _ways(case).items()
    found = {"+".join(libraries): contender for libraries, contender in ways if all(map(is_loaded, libraries))}
    if not found and case.op == "topk" and not case.is_prefill:  # it takes no lengths, so every row must be full
        bind = from_function(lambda x: torch.topk(x.scores, x.case.k, sorted=False).indices).bind
        return {TORCH_TOPK: Contender(bind, _in_our_order, any_ties=True)}
    return found


def _ways(case: Case) -> dict[tuple[str, ...], Contender]:
    if case.op == "logits":
        return {(DEEP_GEMM,): Contender(_on_even_rows(_bind_logits), _real_rows)}
    if case.op == "topk":
        return {(SGLANG,): Contender(lambda x: partial(_bind_selection(x), x.scores), _in_our_order, any_ties=True)}
    if case.op == "indexer_topk":
        return {(DEEP_GEMM, SGLANG): Contender(_bind_indexer_topk, _in_our_order)}
    builds = (FLASH_MLA, VLLM_FLASH_MLA)
    if case.op == "attention":
        return {(build,): Contender(partial(_bind_attention, build), _without_padding) for build in builds}
    if case.op in ("step", "host"):
        return {(DEEP_GEMM, SGLANG, build): Contender(partial(_bind_step, build), _convert_step) for build in builds}
    return {}


def _with_even_rows(x: Inputs) -> Inputs:
    """DeepGEMM reads a request's keys once for every two rows on Hopper, so an odd row gets a copy as its partner."""
    case = x.case
    if case.rows_each == 1 or case.rows_each % 2 == 0:
        return x
    order = torch.arange(case.rows, device=x.lengths.device).view(case.batch, -1)
    order = torch.cat([order, order[:, -1:]], 1).flatten()
    index_q, lengths = x.index_q.view(torch.uint8)[order].view(x.index_q.dtype), x.lengths[order]
    even, batch = replace(case, rows_each=case.rows_each + 1), Batch(lengths, x.batch.block_table)
    return replace(x, case=even, batch=batch, lengths=lengths, index_q=index_q, weights=x.weights[order])


def _on_even_rows(bind: Callable[[Inputs], Callable[[], Tensor]]) -> Callable[[Inputs], Callable[[], Tensor]]:
    return lambda x: bind(_with_even_rows(x))


def _by_request(x: Inputs, rows: Tensor) -> Tensor:
    """A view as `[requests, rows_each, ...]`, without any partner."""
    return rows.unflatten(0, (x.case.batch, -1))[:, : x.case.rows_each]


def _real_rows(x: Inputs, rows: Tensor) -> Tensor:
    return _by_request(x, rows).flatten(0, 1)


def _bind_logits(x: Inputs) -> Callable[[], Tensor]:
    deep_gemm, case = load(DEEP_GEMM), x.case
    if case.is_prefill:
        arguments = (packed_keys(x), x.weights, torch.zeros_like(x.lengths), x.lengths)
        return partial(score_packed, deep_gemm, x.index_q, *arguments, max_seqlen_k=0)

    # On Hopper it takes one or two rows a request, so longer requests go as several.
    together = 2 - case.rows_each % 2
    lengths, table = x.lengths.view(-1, together), _table_by_rows(x, together)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    q, cache = x.index_q.unflatten(0, (-1, together)), x.index_cache.planes[0].unsqueeze(2)
    return partial(score_paged, deep_gemm, q, cache, x.weights, lengths, table, schedule, case.max_length)


def _table_by_rows(x: Inputs, together: int = 1) -> Tensor:
    assert x.batch.block_table is not None
    return x.batch.block_table.repeat_interleave(x.case.rows_each // together, 0)


def _bind_selection(x: Inputs, table: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Picks positions, or slots when given a table."""
    library, lengths = load(SGLANG), x.lengths
    picks = lengths.new_empty((x.case.rows, x.case.k))
    if x.case.is_prefill:
        offsets = torch.zeros_like(lengths)
        return lambda scores: library.topk_transform_ragged(scores, lengths, None, offsets, picks) or picks
    plan = lengths.new_zeros((x.case.rows + 1, 2))
    library.topk_plan(lengths, plan, -1)
    return lambda scores: library.topk_transform_paged(scores, lengths, table, picks, PAGE_SIZE, plan, None) or picks


def _bind_indexer_topk(x: Inputs, table: Tensor | None = None) -> Callable[[], Tensor]:
    score, select = _bind_logits(x), _bind_selection(x, table)
    return lambda: select(score())


def _bind_attention(build: str, x: Inputs) -> Callable[[], Tensor]:
    if x.case.is_prefill:
        every_position = torch.arange(x.case.context, dtype=torch.int32, device=x.q.device)[None]
        slots = so.to_slots(every_position, x.batch, x.cache, backend="torch")[0]
        return _bind_attention_to_rows(build, x, so.gather(x.cache, slots, backend="torch"), x.positions)
    if x.case.format == "bf16":
        return _bind_attention_to_rows(build, x, x.cache.planes[0].flatten(0, 1), x.slots)
    return _bind_attention_to_pages(build, x, x.slots)


def _padded_query(x: Inputs) -> Tensor:
    return torch.nn.functional.pad(x.q, (0, 0, 0, -x.case.heads % HEAD_STEP))


def _bind_attention_to_rows(build: str, x: Inputs, rows: Tensor, indices: Tensor) -> Callable[[], Tensor]:
    """The prefill kernel, over bf16 rows."""
    library, arguments = load(build), (rows[:, None], indices[:, None], x.scale, VALUE_DIM)
    q = x.q if build == VLLM_FLASH_MLA and x.case.heads in _VLLM_FEW_HEADS else _padded_query(x)
    if build == VLLM_FLASH_MLA:
        return lambda: library.sparse_prefill_fwd(q, *arguments, None, None, None)[0]
    options = legacy_options(library)
    if "return_log2_lse" in inspect.signature(library.flash_mla_sparse_fwd).parameters:
        options["return_log2_lse"] = False  # writes no statistics, as we write none
    return lambda: library.flash_mla_sparse_fwd(q, *arguments, **options)[0]


def _bind_attention_to_pages(build: str, x: Inputs, slots: Tensor) -> Callable[[], Tensor]:
    """The decode kernel. Its first call makes the schedule."""
    library, cache = load(build), x.cache.planes[0].unsqueeze(2)
    q, slots = _by_request(x, _padded_query(x)), _by_request(x, slots)
    if build == VLLM_FLASH_MLA:
        attend, rest = partial(library.sparse_decode_fwd, q, cache, slots, None, None), (None, None, None, VALUE_DIM)
        schedule = attend(None, None, *rest, x.scale)[2:]
        return lambda: attend(*schedule, *rest, x.scale)[0]
    arguments = (q, cache, None, None, VALUE_DIM, library.get_mla_metadata()[0], None, x.scale, False, True, slots)
    attend = partial(library.flash_mla_with_kvcache, *arguments, **legacy_options(library))
    attend()
    return lambda: attend()[0]


def _bind_step(build: str, x: Inputs) -> Callable[[], tuple[Tensor, Tensor]]:
    even = _with_even_rows(x)
    if even is x:
        pick = _bind_indexer_topk(x, _table_by_rows(x))
    else:
        picking = replace(even, lengths=even.lengths.clone())
        picking.lengths.view(x.case.batch, -1)[:, -1] = 0  # a partner needs no picks
        score, select = _bind_logits(even), _bind_selection(picking, _table_by_rows(even))

        def pick() -> Tensor:
            return select(score())

    attend = _bind_attention_to_pages(build, x, pick())  # every call picks into the same buffer
    return lambda: (pick(), attend())


def _in_our_order(x: Inputs, positions: Tensor) -> Tensor:
    last = torch.iinfo(torch.int32).max
    ordered = positions.int().masked_fill(positions < 0, last).sort().values
    return ordered.masked_fill_(ordered == last, -1)


def _without_padding(x: Inputs, out: Tensor) -> Tensor:
    return out.flatten(0, -3)[:, : x.case.heads]


def _convert_step(x: Inputs, result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    slots, out = _real_rows(x, result[0]), result[1]
    pages, columns = _table_by_rows(x).sort()
    found = torch.searchsorted(pages, slots // PAGE_SIZE).clamp_(max=pages.shape[1] - 1)
    positions = torch.where(slots < 0, -1, columns.gather(1, found) * PAGE_SIZE + slots % PAGE_SIZE)
    return _in_our_order(x, positions), _without_padding(x, out)
