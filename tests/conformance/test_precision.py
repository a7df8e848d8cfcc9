"""The precision cases need the bounds' term for large products and their floor, and the bounds still bite there."""

import pytest
import torch

import sieveops as so
from sieveops._conformance.case import FULL, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.trial import Trial
from sieveops.conformance import compare, oracle


def call_of(name):
    (case,) = choose(all_cases(), FULL, patterns=[f"sparse_attention/precision/{name}"])
    return case.body(Trial("torch", torch.device("cpu"), name)).arguments


def as_a_kernel_would(call, sums=torch.float32):
    """Scores summed 16 products at a time, and weights held in q's type."""
    q, keys = call["q"], so.gather(call["cache"], call["indices"][0], dtype=torch.float32)
    scores = torch.zeros(*q.shape[:2], len(keys), dtype=sums)
    for queries, part in zip(q.float().split(16, 2), keys.split(16, 1), strict=True):
        scores += queries @ part.T
    scores = scores.float() * call["scale"]
    weights = (scores - scores.amax(2, keepdim=True)).exp()
    out = weights.to(q.dtype).float() @ keys[:, :512] / weights.sum(2, keepdim=True)
    return out.to(q.dtype), scores.logsumexp(2)


def oracle_of(call):
    return oracle.sparse_attention(call["q"], call["cache"], call["indices"], call["scale"], batch=None)


@pytest.mark.parametrize(
    ("name", "term"), [("cancelling/aligned/bf16/h16", "score_errors"), ("subnormal_weights/fp16", "floors")]
)
def test_an_honest_kernel_needs_the_term(name, term):
    call = call_of(name)
    (out, lse), want = as_a_kernel_would(call), oracle_of(call)
    compare.attention(out, want, lse=lse)
    setattr(want, term, 0.0)
    with pytest.raises(compare.Mismatch):
        compare.attention(out, want, lse=lse)


def test_scores_summed_in_fp16_are_still_caught():
    call = call_of("cancelling/random/bf16/h16")
    with pytest.raises(compare.Mismatch):
        compare.attention(as_a_kernel_would(call, torch.float16)[0], oracle_of(call))


def test_ordinary_inputs_gain_next_to_nothing(make_calls):
    call = make_calls()["sparse_attention"][1]
    want = oracle.sparse_attention(call["q"], call["cache"], call["indices"], call["scale"], batch=call["batch"])
    assert want.score_errors.max() < compare.LSE_ABSOLUTE / 2 and want.floors.max() < 1e-30
    assert len(want) == 5
