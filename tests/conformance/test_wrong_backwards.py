"""Conformance catches the faults that backward kernels are known to have."""

from dataclasses import replace

import pytest
import torch

from sieveops._conformance.cases import all_cases
from sieveops._conformance.runner import Runner


def within_keys(call):
    return torch.full_like(call.indices[:, 0], len(call.kv))


FAULTS = {
    "bfloat16": lambda call: replace(call, indices=call.indices.clamp(min=0)),  # a pick of -1 is read
    "late_columns": lambda call: replace(call, counts=within_keys(call)),  # columns are held against the keys' number
    "counts": lambda call: replace(call, counts=None),
    "infinite_sinks": lambda call: replace(call, sink=None),
    "layout/padded": lambda call: replace(call, grad_lse=None),
    "scores_near_100": lambda call: replace(call, lse=call.lse.bfloat16().float()),
    "value_dim": lambda call: replace(call, output=call.output * 1.02),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_its_case(fake_backend, name):
    fake_backend("sparse_attention_backward", lambda call, right: right(FAULTS[name](call)))
    case = next(each for each in all_cases() if each.name == f"sparse_attention_backward/{name}")
    assert [Runner("cpu").run(case, backend).status for backend in ("torch", "fake")] == ["passed", "failed"]
