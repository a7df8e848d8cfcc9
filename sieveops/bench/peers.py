"""DeepGEMM, SGLang's top-k and FlashMLA at their best: schedules, padding and packed copies stay outside the timing."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops.backends.vendor.deep_gemm import score_packed, score_paged
from sieveops.backends.vendor.flash_mla import HEAD_STEP, VALUE_DIM, legacy_options
from sieveops.bench.case import PAGE_SIZE, Case
from sieveops.bench.contender import Contender, from_function
from sieveops.bench.inputs import Inputs, packed_keys

TOPK_VARIABLE = "SIEVEOPS_SGLANG_TOPK"
TORCH_TOPK = "torch.topk"
_DEEP_GEMM, _SGLANG, _FLASH_MLA = "DeepGEMM", "SGLang", "FlashMLA"


@functools.cache
def _load(library: str) -> Any:
    """The library, or the reason why it is missing."""
    try:
        if library != _SGLANG:
            return import_module({_DEEP_GEMM: "deep_gemm", _FLASH_MLA: "flash_mla"}[library])
        if not os.environ.get(TOPK_VARIABLE):
            return f"{TOPK_VARIABLE} is not set"
        return import_module("tvm_ffi").load_module(os.environ[TOPK_VARIABLE])
    except Exception as error:  # a library built for another torch or CUDA fails in many ways
        return f"{type(error).__name__}: {error}"


def describe_peers() -> dict[str, str]:
    """Each peer's version, or why it is missing."""
    found = {name: _load(name) for name in (_DEEP_GEMM, _SGLANG, _FLASH_MLA)}
    return {
        name: f"missing ({each})" if isinstance(each, str) else "loaded" if name == _SGLANG else _version(each)
        for name, each in found.items()
    }


def _version(module: Any) -> str:
    return str(getattr(module, "__version__", "loaded"))


def find_peer(case: Case) -> tuple[str, Contender] | None:
    """The libraries that together do the case's work, if all are here."""
    libraries, contender = _PEERS[case.op]
    if not case.has_peer or any(isinstance(_load(name), str) for name in libraries):
        return None
    return "+".join(libraries), contender


def torch_topk() -> Contender:
    """It takes no lengths, so it does a case's work only where every row is full."""
    call = from_function(lambda inputs: torch.topk(inputs.scores, inputs.case.k, sorted=False).indices)
    return Contender(call.bind, _in_our_order, any_ties=True)


def _bind_logits(x: Inputs) -> Callable[[], Tensor]:
    deep_gemm, case = _load(_DEEP_GEMM), x.case
    if case.is_prefill:
        arguments = (packed_keys(x), x.weights, torch.zeros_like(x.lengths), x.lengths)
        return functools.partial(score_packed, deep_gemm, x.index_q, *arguments, max_seqlen_k=0)

    # On Hopper it takes one or two rows a request, so longer requests go as several.
    together = 2 - case.rows_each % 2
    lengths, table = x.lengths.view(-1, together), _table_by_rows(x, together)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    q, cache = x.index_q.unflatten(0, (-1, together)), x.index_cache.planes[0].unsqueeze(2)
    return functools.partial(score_paged, deep_gemm, q, cache, x.weights, lengths, table, schedule, case.max_length)


def _table_by_rows(x: Inputs, together: int = 1) -> Tensor:
    assert x.batch.block_table is not None
    return x.batch.block_table.repeat_interleave(x.case.rows_each // together, 0)


def _bind_selection(x: Inputs, table: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Picks positions, or slots when given a table."""
    library, lengths = _load(_SGLANG), x.lengths
    picks = lengths.new_empty((x.case.rows, x.case.k))
    if x.case.is_prefill:
        offsets = torch.zeros_like(lengths)
        return lambda scores: library.topk_transform_ragged(scores, lengths, None, offsets, picks) or picks
    plan = lengths.new_zeros((x.case.rows + 1, 2))
    library.topk_plan(lengths, plan, -1)
    return lambda scores: library.topk_transform_paged(scores, lengths, table, picks, PAGE_SIZE, plan, None) or picks


def _bind_topk(x: Inputs) -> Callable[[], Tensor]:
    return functools.partial(_bind_selection(x), x.scores)


def _bind_attention_over(x: Inputs, slots: Tensor) -> Callable[[], Tensor]:
    flash_mla, case = _load(_FLASH_MLA), x.case
    q = torch.nn.functional.pad(x.q, (0, 0, 0, -case.heads % HEAD_STEP))
    options = legacy_options(flash_mla)
    if case.is_prefill or case.format == "bf16":
        if case.is_prefill:
            every_slot = torch.arange(x.cache.num_slots, device=q.device)
            kv, slots = so.gather(x.cache, _slots_of(x, every_slot), backend="torch")[:, None], x.positions
        else:
            kv = x.cache.planes[0].view(-1, 1, x.cache.dim)
        indices = slots[:, None]
        return lambda: flash_mla.flash_mla_sparse_fwd(q, kv, indices, x.scale, VALUE_DIM, **options)[0]

    by_request = (case.batch, case.rows_each)
    q, slots, cache = q.unflatten(0, by_request), slots.unflatten(0, by_request), x.cache.planes[0].unsqueeze(2)
    schedule, _ = flash_mla.get_mla_metadata()
    arguments = (q, cache, None, None, VALUE_DIM, schedule, None, x.scale, False, True, slots)
    flash_mla.flash_mla_with_kvcache(*arguments, **options)  # fills the schedule
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments, **options)[0]


def _slots_of(x: Inputs, positions: Tensor) -> Tensor:
    assert x.batch.block_table is not None
    return x.batch.block_table[0][positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def _bind_indexer_topk(x: Inputs, table: Tensor | None = None) -> Callable[[], Tensor]:
    score, select = _bind_logits(x), _bind_selection(x, table)
    return lambda: select(score())


def _bind_step(x: Inputs) -> Callable[[], tuple[Tensor, Tensor]]:
    pick = _bind_indexer_topk(x, _table_by_rows(x))
    attend = _bind_attention_over(x, pick())  # every call picks into the same buffer
    return lambda: (pick(), attend())


def _in_our_order(x: Inputs, positions: Tensor) -> Tensor:
    last = torch.iinfo(torch.int32).max
    ordered = positions.int().masked_fill(positions < 0, last).sort().values
    return ordered.masked_fill_(ordered == last, -1)


def _without_padding(x: Inputs, out: Tensor) -> Tensor:
    return out.flatten(0, -3)[:, : x.case.heads]


def _convert_step(x: Inputs, result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    slots, out = result
    pages, columns = _table_by_rows(x).sort()
    found = torch.searchsorted(pages, slots // PAGE_SIZE).clamp_(max=pages.shape[1] - 1)
    positions = torch.where(slots < 0, -1, columns.gather(1, found) * PAGE_SIZE + slots % PAGE_SIZE)
    return _in_our_order(x, positions), _without_padding(x, out)


_STEP = ((_DEEP_GEMM, _SGLANG, _FLASH_MLA), Contender(_bind_step, _convert_step))
_PEERS: dict[str, tuple[tuple[str, ...], Contender]] = {
    "step": _STEP,
    "host": _STEP,
    "logits": ((_DEEP_GEMM,), Contender(_bind_logits)),
    "topk": ((_SGLANG,), Contender(_bind_topk, _in_our_order, any_ties=True)),
    "indexer_topk": ((_DEEP_GEMM, _SGLANG), Contender(_bind_indexer_topk, _in_our_order)),
    "attention": ((_FLASH_MLA,), Contender(lambda x: _bind_attention_over(x, x.slots), _without_padding)),
}
