"""No setting of PyTorch's changes a result. Conformance asks the same of every backend, in `promise/ambient_state`."""

from functools import partial

import pytest
import torch

import sieveops as so
from sieveops import dcp, speculative
from sieveops._conformance.ambient import ambient_states
from sieveops._conformance.trial import same_results
from sieveops._data.formats import FORMATS
from sieveops._ops.catalog import OPS
from sieveops.compat.deep_gemm import _operands
from sieveops.conformance import compare

STATES = list(ambient_states(torch.device("cpu")))
HALVES = (torch.bfloat16, torch.float16)


def assert_unmoved(calls, state, device):
    for name, call in calls.items():
        want = call()
        so.reload_env()  # forgets what the call prepared
        with ambient_states(torch.device(device))[state]():
            got = call()
        same_results(got, want, f"of {name}")


def parts(dtype, device):
    return list(torch.randn(2, 3, 4, 8, dtype=dtype, device=device)), list(
        torch.randn(2, 3, 4, device=device).to(dtype)
    )


@pytest.mark.parametrize("state", STATES)
def test_every_op(make_calls, state, device):
    calls = {name: partial(op, **given) for name, (op, given) in make_calls(device).items()}
    calls = {name: call for name, call in calls.items() if not OPS[name].record.written_inputs}
    calls |= {f"a list of {dtype} parts": partial(so.merge_partials, *parts(dtype, device)) for dtype in HALVES}
    assert_unmoved(calls, state, device)


@pytest.mark.parametrize("state", STATES)
def test_every_format(state, device):
    def round_trip(format, values, slots):
        cache = so.PagedCache.zeros(format, 2, 4, dim=values.shape[1], device=device)
        so.store(cache, values, slots)
        return so.gather(cache, slots, dtype=torch.float32)

    slots, calls = torch.arange(5, device=device), {}
    for format, spec in FORMATS.items():
        calls[format] = partial(round_trip, format, torch.randn(5, (*spec.dims, 64)[0], device=device).half(), slots)
    assert_unmoved(calls, state, device)


@pytest.mark.parametrize("state", STATES)
def test_dcp_and_speculative(make_calls, state, device):
    made, shard = make_calls(device), dcp.Shard(0, 1)
    scoring, attention = made["indexer_topk"][1], made["sparse_attention"][1]
    cache, positions, batch = (attention[name] for name in ("cache", "indices", "batch"))
    tokens = torch.randint(2, (4, 6), device=device)
    calls = {
        "indexer_topk": partial(dcp.indexer_topk, **scoring, shard=shard),
        "gather": partial(dcp.gather, cache, batch, shard, 300),
        "draft_lengths": partial(speculative.draft_lengths, torch.rand(4, 5, device=device).half(), p_min=0.3, n_min=2),
        "accept_greedy": partial(speculative.accept_greedy, tokens[:, 1:], tokens, tokens.sum(1)),
    }
    for dtype in HALVES:
        latent, rope = attention["q"].to(dtype).split(512, 2)
        options = {"q_rope": rope, "q_layout": "heads", "sink": attention["sink"].to(dtype)}
        calls[str(dtype)] = partial(dcp.sparse_attention, latent, cache, positions, 0.07, batch, shard, **options)
    assert_unmoved(calls, state, device)


@pytest.mark.parametrize("state", STATES)
def test_the_oracle(make_calls, state):
    calls = [(op, given) for name, (op, given) in make_calls().items() if not OPS[name].record.written_inputs]
    calls.append((so.merge_partials, dict(zip(("outs", "lses"), parts(torch.float16, "cpu"), strict=True))))
    for op, given in calls:
        result = op(**given)
        want = compare.verify(op, result, **given)
        with ambient_states(torch.device("cpu"))[state]():
            assert compare.verify(op, result, **given) == want


def test_a_compiled_merge_of_a_list_under_autocast():
    outs, lses = parts(torch.float16, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.compile(so.merge_partials, fullgraph=True, backend="aot_eager")(outs, lses)
    same_results(got, so.merge_partials(outs, lses), "of the merge")


@pytest.mark.parametrize("state", STATES)
def test_a_drop_ins_scaled_query_in_several_runs(state, monkeypatch):
    monkeypatch.setattr(_operands, "_MOST_DECODED_ROWS", 2)
    values, scales = torch.randint(256, (3, 4, 64), dtype=torch.uint8), torch.full((3, 4), 0x7F7F7F7F).int()
    assert_unmoved({"the query": partial(_operands.plain_query, values, scales, torch.randn(3, 4))}, state, "cpu")
