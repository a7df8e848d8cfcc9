"""Hopper's own kernels run every model."""

import json
from itertools import product

import pytest

from sieveops._cli import main
from sieveops._models import PUBLISHED


@pytest.mark.parametrize(
    "hardware",
    [pytest.param(["--hardware", "sm90"], id="assumed"), pytest.param([], id="here", marks=pytest.mark.sm90)],
)
@pytest.mark.parametrize("model", {model: name for name, model in PUBLISHED.items()}.values())
def test_explain_shows_cuda_sm90_for_decode_and_prefill(capsys, model, hardware):
    calls = [("indexer_topk",), ("sparse_attention",), ("sparse_attention", "--tp", "8")]
    if model == "deepseek-v4.1":
        calls += [(*call, "--format", "fp8_ds_v41") for call in calls[1:]]
    if model == "dots3-note":  # its sliding windows
        calls += [("sparse_attention", "--format", "bf16", "--heads", "64", "--dim", "1088")]
    calls += [(op, "--format", "fp4_index") for op in ("indexer_logits", "indexer_topk")]
    for call, rows in product(calls, ("1", "4096")):
        assert main(["explain", *call, *hardware, "--json", "--model", model, "--rows", rows]) == 0
        assert json.loads(capsys.readouterr().out)["backend"] == "cuda_sm90", (call, rows)
