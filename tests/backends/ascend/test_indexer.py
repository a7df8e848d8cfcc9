import pytest
import torch

import sieveops as so
from sieveops.conformance import oracle
from tests.backends.ascend import scenes
from tests.backends.ascend.scenes import ints


def preferred_index(npu):
    return "fp8_index_split" if npu.chip == "a5" else "int8_index_split"


@pytest.mark.parametrize("heads", [1, 12, 64])
@pytest.mark.parametrize("format", ["bf16", "fp16", "int8_index_split", "fp8_index_split"])
def test_mixed_batch(npu, format, heads):
    cache, batch = scenes.mixed_batch(format, dim=128)
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 6, heads), cache, batch, 128, return_scores=True)
    fused = format != "fp8_index_split" or npu.chip == "a5"
    op = "quantized_indexer" if format.endswith("split") else "indexer"
    assert [launch.op for launch in npu.launches] == [op] * fused


def test_a_causal_request_reaches_the_vendor_whole(npu):
    cache, table = scenes.paged(preferred_index(npu), [300, 40])
    batch = so.Batch.causal(ints([300, 40]), table, cu_seqlens_q=ints([0, 50, 90]))
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 90), cache, batch, 32)
    assert [launch.busy_requests for launch in npu.launches] == [2]


def test_lengths_that_are_not_causal(npu):
    cache, table = scenes.paged(preferred_index(npu), [200, 200])
    q, weights = scenes.index_query(cache, 12)
    for batch in (
        so.Batch(ints([9, 10, 200, -4, 1, 50, 51, 52, 52, 0, 1, 199]), table),
        so.Batch.causal(ints([200, 3]), table, cu_seqlens_q=ints([2, 5, 10])),
        so.Batch.causal(ints([200, 102]), table, max_length=100),
        so.Batch.causal(ints([800, 90]), table, compress_ratio=4),
        so.Batch.causal(ints([200, 102]), table, max_length=0),
    ):
        npu.verify(so.indexer_topk, q, weights, cache, batch, 16, return_scores=True)


def test_pages_outside_the_cache_are_not_seen(npu):
    cache, table = scenes.paged(preferred_index(npu), [100, 70, 40], 16)
    table[0, 1], table[0, 6], table[1, 0], table[2, :2] = -1, cache.num_pages, 1 << 30, -9
    batch = so.Batch.causal(ints([100, 70, 40]), table)
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 24), cache, batch, 20, return_scores=True)


def test_a_short_row_gets_every_position_whatever_it_scores(npu):
    cache, table = scenes.paged("bf16", [10], dim=128)
    cache.planes[0][table[0, 0], 4] = 3e38
    q, weights = torch.ones(1, 8, 128).bfloat16(), -torch.ones(1, 8)
    picks = npu.verify(so.indexer_topk, q, weights, cache, so.Batch(ints([10]), table), 12)
    assert picks.tolist() == [[*range(10), -1, -1]]


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_weights_beyond_fp16(npu, size):
    for format in ("int8_index_split", "fp16"):
        cache, batch = scenes.mixed_batch(format, dim=128)
        q, weights = scenes.index_query(cache, 6)
        npu.verify(so.indexer_topk, q, weights * size, cache, batch, 32)


def test_ties_are_right_by_score_and_explain_says_so(npu):
    cache = so.PagedCache("bf16", torch.ones(1, 64, 128).bfloat16())
    arguments = (torch.ones(1, 8, 128).bfloat16(), torch.ones(1, 8), cache, so.Batch(ints([64]), ints([[0]])), 4)
    picks, scores = npu.verify(so.indexer_topk, *arguments, return_scores=True)
    assert picks.tolist() != oracle.indexer_topk(*arguments).tolist() and scores.tolist() == [[1024] * 4]
    notes = " ".join(so.explain(so.indexer_topk, *npu.put(arguments)).candidates[0].reasons)
    assert "ties" in notes and ("rounds scores to bf16" in notes) == (npu.chip == "a5")
    assert so.indexer_topk(*npu.put(arguments), backend="torch").tolist() == [[0, 1, 2, 3]]


def test_close_scores_are_told_apart_to_each_chips_precision(npu):
    cache = so.PagedCache("bf16", (1 + torch.rand(8, 64, 128) / 2).bfloat16())
    arguments = (torch.ones(1, 8, 128).bfloat16(), torch.ones(1, 8), cache, so.Batch(ints([512]), ints([range(8)])))
    picks, scores = (each.cpu() for each in so.indexer_topk(*npu.put(arguments), 256, return_scores=True))
    logits = oracle.indexer_logits(*arguments).values[0]
    assert scores[0].tolist() == logits[picks[0]].tolist()
    shortfall = 1 - scores.min() / logits.topk(256).values.min()
    assert 0 < shortfall <= 2**-7 if npu.chip == "a5" else shortfall == 0


@pytest.mark.parametrize(
    ("format", "k", "fused"), [("bf16", 3072, True), ("bf16", 2051, False), ("int8_index_split", 3072, False)]
)
def test_large_k(npu, format, k, fused):
    cache, table = scenes.paged(format, [3200], dim=128)
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 1), cache, so.Batch(ints([3200]), table), k)
    assert bool(npu.launches) == fused


def test_kept_ends_stay_on_the_vendors_op(npu):
    cache, batch = scenes.mixed_batch(preferred_index(npu), 16)
    batch.block_table[2, 0] = -1
    kept = {"keep_first": 20, "keep_last": 100, "return_scores": True}
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 6), cache, batch, 128, **kept)
    assert [launch.op for launch in npu.launches] == ["quantized_indexer"]


def test_a_small_workspace_cuts_the_rows(npu):
    cache, batch = scenes.mixed_batch(preferred_index(npu))
    npu.verify(so.indexer_topk, *scenes.index_query(cache, 6), cache, batch, 64, max_workspace_bytes=80_000)
    assert len(npu.launches) == 3
