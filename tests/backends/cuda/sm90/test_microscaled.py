"""DeepSeek V4.1's formats on Hopper's tuned kernels, in the simulator."""

import pytest
import torch

import sieveops as so
from sieveops._conformance import builders as build
from sieveops._conformance.trial import Trial
from sieveops.backends.cuda.sm90.attention.prefill import shared_gather, widened_rows
from tests.backends.cuda.simulator import simulated_h100
from tests.backends.cuda.simulator.cases import kernels_that_pass

FORMATS = ("fp8_ds_v41", "fp4_ds_v41")
DECODE, GENERAL, BLOCKS = (f"sm90/logits/{name}.cu" for name in ("decode", "general", "blocks"))
FEW_HEADS, MANY_HEADS = (f"sm90/attention/{name}/kernel.cu" for name in ("few_heads", "many_heads"))
REFINE, CUT = "sm90/attention/refine_lse.cu", "sm90/attention/balanced/cut.cu"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# One SM has blocks go from row to row, and many split a row over a cluster.
@pytest.mark.parametrize(
    ("case", "sms", "kernels"),
    [
        ("indexer_logits/fp4/every_distance/decode", 1, {DECODE}),
        ("indexer_logits/fp4/one_row_and_several", 1, {DECODE}),
        ("indexer_logits/fp4/same_bits/h27", 2, {GENERAL, DECODE}),
        ("sparse_attention/v41/h8/decode", 132, {FEW_HEADS}),
        ("sparse_attention/v41/h8/prefill", 1, {FEW_HEADS}),
        ("sparse_attention/v41/h64/decode", 1, {MANY_HEADS}),
        ("sparse_attention/v41/h8/lse_near_zero", 132, {REFINE}),
        *(slow(f"sparse_attention/v41/h8/every_scale/{format}", 1, {FEW_HEADS}) for format in FORMATS),
        *(slow(f"sparse_attention/v41/h64/every_scale/{format}", 1, {MANY_HEADS}) for format in FORMATS),
        slow("sparse_attention/v41/h8/fp4_ds_v41+fp8_ds_v41", 4, {FEW_HEADS}),
        slow("sparse_attention/v41/h64/fp4_ds_v41+fp8_ds_v41", 2, {MANY_HEADS}),
        slow("sparse_attention/v41/h64/decode", 12, {MANY_HEADS}),
        slow("sparse_attention/v41/h64/prefill", 1, {MANY_HEADS}),
        slow("sparse_attention/v41/h8/one_long_row/fp4_ds_v41", 8, {CUT, FEW_HEADS}),
        slow("sparse_attention/v41/h64/one_long_row/fp4_ds_v41", 8, {CUT, MANY_HEADS}),
        slow("indexer_logits/fp4/every_distance/prefill", 1, {GENERAL}),
        slow("indexer_logits/fp4/long_rows", 1, {DECODE}),
        slow("indexer_logits/fp4/pages_of_12", 1, {GENERAL}),
        *(slow(f"indexer_logits/fp4/same_bits/h{heads}", 2, {GENERAL, DECODE}) for heads in (9, 64)),
        *(slow(f"indexer_topk/fp4/same_bits/h{heads}", 2, {GENERAL, BLOCKS}) for heads in (9, 27)),
        *(slow(f"indexer_topk/fp4/same_bits/h{heads}", 2, {DECODE, BLOCKS}) for heads in (32, 64)),
    ],
)
def test_case_passes(case, sms, kernels):
    assert kernels <= set(kernels_that_pass(case, sms=sms))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("route", "heads"), [(shared_gather, 8), (widened_rows, 64)])
def test_prefill_reads_keys_that_were_widened_once(monkeypatch, format, route, heads):
    monkeypatch.setattr(route, "_SHORTEST_MICROSECONDS", 0)
    trial = Trial("cuda_sm90", torch.device("cpu"), "widened")
    call = build.sparse_attention(trial, format=format, heads=heads, k=160, lengths=(200,), rows=32)
    with simulated_h100(sms=1) as gpu:
        trial.check(call)
    assert "widen_keys" in [spec.name for spec in gpu.launches]


@pytest.mark.parametrize("rows", [1, 2])
def test_a_nan_scale_makes_only_its_own_logit_nan(rows):
    cache = so.PagedCache.zeros("fp4_index", 1, 64)
    so.store(cache, torch.ones(64, 128), torch.arange(64))
    cache.fields.scales[0, [3, 12, 40, 63], range(4)] = 0xFF
    q, batch = torch.ones(rows, 32, 128).to(torch.float8_e4m3fn), so.Batch(torch.full((rows,), 64), torch.tensor([[0]]))
    with simulated_h100(sms=1):
        logits = so.indexer_logits(q, torch.ones(rows, 32), cache, batch, backend="cuda_sm90")
    want = torch.full((rows, 64), 32.0 * 128).index_fill(1, torch.tensor([3, 12, 40, 63]), torch.nan)
    torch.testing.assert_close(logits, want, rtol=0, atol=0, equal_nan=True)
