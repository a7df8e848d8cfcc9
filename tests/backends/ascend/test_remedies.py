"""Takes each remedy out of the source, one at a time, and requires that a test which passed then fails."""

import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from sieveops.backends import ascend
from sieveops.backends.ascend import merge, routes, vendor
from sieveops.backends.ascend.attention import _one_request, _Source
from sieveops.backends.ascend.indexer import _ascending, _causal_runs, _close_up, _launch
from sieveops.backends.torch import storage, topk
from sieveops.conformance.compare import Mismatch
from tests.backends.ascend import test_attention as attention
from tests.backends.ascend import test_indexer as indexer
from tests.backends.ascend import test_other_ops as other
from tests.backends.ascend.npu import Npu
from tests.backends.ascend.simulator import on_cpu, on_wheel
from tests.backends.ascend.simulator.kernels import Refused
from tests.backends.ascend.simulator.rules import Violation

pytestmark = pytest.mark.skipif(bool(on_wheel.SOC), reason="needs an environment without torch_npu")


class Removal(NamedTuple):
    chips: str
    function: Callable
    remedy: str
    without_it: str
    test: Callable


HOLES = partial(attention.test_holes_and_unseen_indices_are_ignored, return_lse=False)
MIXED = partial(attention.test_mixed_batch, dtype=torch.bfloat16, width=576)
PROMISED, WITH_LSE = (partial(MIXED, options={name: True}) for name in ("plain_topk", "return_lse"))
REPEATS = attention.test_every_row_reaches_the_last_slots_and_repeats_count
EMPTY_SHARD = attention.test_an_empty_shard_takes_no_weight_in_a_merge
BROKEN_PROMISE = attention.test_a_broken_promise_stays_in_bounds
MERGE = partial(other.test_merge_with_empty_parts, dtype=torch.float32, with_sink=False)
STORE = partial(other.test_store_skips_slots_outside_the_cache, format="int8_index_split")
INDEXER = partial(indexer.test_mixed_batch, format="int8_index_split", heads=12)
BAD_PAGES = indexer.test_pages_outside_the_cache_are_not_seen

# fmt: off
REMOVALS = {
    # The numbers are those of the defects in docs/ascend.md.
    "1: an empty row's statistics": Removal(
        "a2 a3", _Source.parts, "(counts == 0)", "(total[:, 0, 0] == 0)", EMPTY_SHARD),
    "1: a zero-length row's max": Removal(
        "a2 a5", _Source.parts, "peak.masked_fill_(empty, -torch.inf)", "peak",
        partial(MIXED, options={"return_max": True})),
    "2: padding on A5": Removal(
        "a5", routes.choose, "not chip.masks_padding", "False", HOLES),
    "2: the count as the gathered length": Removal(
        "a5", _Source._attend_gathered, "kv=counts", "kv=torch.full_like(counts, len(ranks))", HOLES),
    "2: skipped rows, gathered": Removal(
        "a5", _Source.parts, "out.masked_fill_(empty, 0)", "out", WITH_LSE),
    "2: skipped rows, paged": Removal(
        "a5", _Source.attend_paged, ".masked_fill_(empty[:, None, None], 0)", "", PROMISED),
    "2: a promised row of only -1": Removal(
        "a5", _Source._promised_requests, "indices[:, 0] < 0", "lengths == 0",
        attention.test_a_promised_row_may_be_blanked_as_padding),
    "3: compaction": Removal(
        "a2 a3 a5", _Source._compacted_slots, ".gather(1, marked_first(valid))", "", HOLES),
    "3: invalidation": Removal(
        "a2 a3", _Source._compacted_slots, "torch.where(valid, slots, -1)", "slots", HOLES),
    "3: a promised index past the length": Removal(
        "a5", _Source._promised_requests, "lengths[:, None] - 1", "self._indices[rows]", BROKEN_PROMISE),
    "4: no causal mask on slots": Removal(
        "a2 a3", _one_request, "_NO_MASK", "_CAUSAL", partial(REPEATS, return_lse=False)),
    "5: an lse leaves the paged route": Removal(
        "a2 a3 a5", routes.choose, "not wants.statistics", "True", attention.test_an_lse_needs_no_gather_on_a2_and_a3),
    "6: all parts empty": Removal(
        "a2 a3", merge.merge_partials, "empty, _WEIGHTLESS", "empty, -torch.inf", MERGE),
    "6: an empty part's out": Removal(
        "a2 a3", merge.merge_partials, ".masked_fill(empty[..., None], 0)", "", MERGE),
    "7: skipped slots": Removal(
        "a2 a3 a5", storage.store, "torch.where(any_kept, slots.index_select(0, sources), 0)", "slots", STORE),
    "7: a skipped row's bytes": Removal(
        "a2 a3 a5", storage.store, "values.index_select(0, sources)", "values", STORE),
    "7: every slot skipped": Removal(
        "a2 a3 a5", storage.store, "where(any_kept, elements", "where(any_kept | True, elements", STORE),
    "8: topk on -inf": Removal(
        "a2 a3", topk.best_columns, "torch.finfo(torch.float32).min", "-torch.inf",
        other.test_topk_on_rows_padded_with_minus_infinity),
    "repeated indices, paged": Removal(
        "a2", _Source._whole_cache_request, "-(-self.columns // cache.page_size)", "0",
        partial(REPEATS, return_lse=False)),
    "repeated indices, unpaged": Removal(
        "a2", _Source._choose_route, "cache.num_slots < self._block", "False", partial(REPEATS, return_lse=True)),
    "a promised page outside the cache": Removal(
        "a2 a5", _Source._promised_requests, ".clamp_(0, self._cache.num_pages - 1)", "", BROKEN_PROMISE),
    "head padding": Removal(
        "a2", vendor.pad_heads, "missing == 0", "True", partial(attention.test_head_counts, heads=12)),
    "a strided cache": Removal(
        "a2 a5", routes._unreadable, "not keys.contiguous", "False", attention.test_a_strided_cache_is_not_copied),
    "page sizes": Removal(
        "a2 a5", routes.choose, "keys.page_size in PAGE_SIZES", "True", attention.test_odd_page_size),
    "the quantised rope's dtype": Removal(
        "a2 a5", routes._unreadable, "dtype != torch.bfloat16", "False",
        attention.test_an_fp16_query_does_not_misread_a_quantised_rope),
    "sinks on A5 only": Removal(
        "a2", routes.choose, "chip.has_sinks", "True", partial(attention.test_sinks, plain_topk=True)),
    "the merge's precision": Removal(
        "a2", merge.merge_partials, "lses.masked_fill(empty, -torch.inf).amax(0)",
        "lses.masked_fill(empty, -torch.inf).amax(0).clamp(max=0)", MERGE),
    "scatter takes no uint8": Removal(
        "a2 a5", ascend._scatter_rows, "memory.dtype == torch.uint8", "False", STORE),
    "the indexer's order": Removal(
        "a2 a5", _ascending, ".gather(1, ascending_order(picks, limit))", "", INDEXER),
    "the indexer's short rows": Removal(
        "a2 a5", _ascending, "lengths <= k", "lengths < 0",
        indexer.test_a_short_row_gets_every_position_whatever_it_scores),
    "the indexer's bad pages": Removal(
        "a2 a5", _close_up, "(table >= 0) & (table < cache.num_pages)", "table == table", BAD_PAGES),
    "the indexer's lengths": Removal(
        "a2 a5", _causal_runs, "(lengths[1:] == lengths[:-1] + 1)", "True",
        indexer.test_lengths_that_are_not_causal),
    "the indexer's fp16 weights": Removal(
        "a2 a5", _launch, "weights = _normalized(weights)\n", "\n",
        partial(indexer.test_weights_beyond_fp16, size=1e9)),
}
# fmt: on


def _run(test, chip):
    torch.manual_seed(0)
    with on_cpu.simulate(chip) as kernels:
        test(Npu(chip, "cpu", kernels.launches))


@pytest.mark.parametrize(
    ("chip", "name"), [(chip, name) for name, removal in REMOVALS.items() for chip in removal.chips.split()]
)
def test_a_test_fails_without(chip, name, monkeypatch):
    _, function, remedy, without_it, test = REMOVALS[name]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(remedy) == 1, f"the remedy has moved: update this test to the new {function.__qualname__}"
    _run(test, chip)
    rebuilt = {}
    exec(source.replace(remedy, without_it), function.__globals__, rebuilt)
    monkeypatch.setattr(function, "__code__", rebuilt[function.__name__].__code__)
    with pytest.raises((Mismatch, Refused, Violation)):
        _run(test, chip)
