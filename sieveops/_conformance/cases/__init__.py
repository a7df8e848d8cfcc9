"""The cases: one module for each op or group of ops, one for the promises that all ops share, and random ones."""

from functools import cache

from sieveops._conformance.case import Case
from sieveops._conformance.cases import (
    ascend,
    attention,
    attention_edges,
    indexer_topk,
    indices,
    logits,
    merges,
    promises,
    properties,
    storage,
    topk,
)

_MODULES = (
    storage,
    logits,
    topk,
    indexer_topk,
    attention,
    attention_edges,
    merges,
    indices,
    promises,
    properties,
    ascend,
)


@cache
def all_cases() -> tuple[Case, ...]:
    return tuple(case for module in _MODULES for cases in module.GROUPS for case in cases)
