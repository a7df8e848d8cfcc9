"""`explain` says what to change in a call that Hopper's kernels take more slowly."""

import pytest
import torch

import sieveops as so
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._ops.explain import explain_on


@pytest.mark.parametrize(("page_size", "is_noted"), [(1, True), (16, True), (96, True), (32, False), (256, False)])
@pytest.mark.parametrize(("op", "keywords"), [(so.indexer_logits, {}), (so.indexer_topk, {"k": 8})])
def test_pages_that_decode_looks_up_key_by_key(op, keywords, page_size, is_noted):
    q, weights = so.quantize_query(torch.randn(1, 64, 128), torch.randn(1, 64))
    batch = so.Batch.causal(torch.tensor([20]), torch.zeros(1, 32, dtype=torch.int32))
    arguments = (q, weights, so.PagedCache.zeros("fp8_index", 1, page_size), batch)
    explanation = explain_on(KNOWN_HARDWARE["sm90"], op, arguments, keywords)
    assert explanation.backend == "cuda_sm90"
    assert (f"use pages of 32, 64 and so on, got {page_size}" in str(explanation)) == is_noted


@pytest.mark.parametrize(("keywords", "is_noted"), [({}, True), ({"counts": torch.tensor([1]).int()}, False)])
def test_padding_that_may_lie_between_indices(keywords, is_noted):
    q, indices = torch.zeros(1, 16, 576, dtype=torch.bfloat16), torch.tensor([[-1, 3]]).int()
    arguments = (q, so.PagedCache.zeros("fp8_ds_mla", 1, 64), indices, 1.0)
    explanation = explain_on(KNOWN_HARDWARE["sm90"], so.sparse_attention, arguments, {"batch": None, **keywords})
    assert explanation.backend == "cuda_sm90"
    assert ("list the valid ones first" in str(explanation)) == is_noted
