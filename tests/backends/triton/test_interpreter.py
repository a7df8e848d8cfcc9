"""The small conformance cases of every op and format, under Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sieveops._ops.catalog import OPS

ROOT = Path(__file__).parents[3]

# `cuda_sm100` runs on no CPU, so its two Triton kernels get a backend of their own, with the same predicates.
BLACKWELL_KERNELS = """
import sys
from sieveops import _cli
from sieveops.backends import triton
from sieveops.backends.cuda.sm100 import attention, logits
from sieveops.backends.table import Serves, TableBackend
from sieveops.dispatch import Support

class Kernels(triton.TritonBackend):
    def __init__(self):
        ops = {"indexer_logits": logits, "sparse_attention": attention}
        TableBackend.__init__(self, {op: Serves(module.run, *module.features) for op, module in ops.items()})

    def supports_combination(self, combination):
        reasons = (logits if combination.op == "indexer_logits" else attention).objections(combination)
        return Support.no(*reasons) if reasons else Support.yes()

triton.BACKENDS[:] = [Kernels()]
sys.exit(_cli.main(sys.argv[1:]))
"""


def interpret(*arguments, **variables):
    """Triton reads its switch when it is imported, so this takes a process."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def conform(folder, program, *options):
    report = folder / "report.json"
    interpret(*program, "conformance", "--backend", "triton", "--small", "--report", str(report), *options)
    return json.loads(report.read_text())


def test_every_op_passes_and_declines_nothing(tmp_path):
    results = conform(tmp_path, ["-m", "sieveops"])["results"]
    assert {each["status"] for each in results} == {"passed"}
    assert {each["op"] for each in results} == set(OPS)


@pytest.mark.parametrize("op", ["indexer_logits", "sparse_attention"])
def test_blackwell_kernels_pass(tmp_path, op):
    totals = conform(tmp_path, ["-c", BLACKWELL_KERNELS], "--op", op)["totals"]
    assert totals["passed"] > 3 * totals["declined"]


def test_long_rows_and_shared_tiles_pass(tmp_path):
    """Paths that no small case reaches: the shortlist, whole or in parts, its overflow, and rows that share keys."""
    program = """
import torch
from sieveops._conformance import builders as build
from sieveops._conformance.trial import Trial

t = Trial("triton", torch.device("cpu"), "0")
for values in ("normal", "equal", "clustered", "periodic", "mostly_masked"):
    t.check(build.topk(t, rows=3, width=40000, k=2048, values=values, scores=True))
    t.check(build.topk(t, rows=1, width=70000, k=2048, values=values))
t.check(build.topk(t, rows=2, width=40000, k=100, lengths=(9000, 50), starts=True))
for rows in (2, 3, 5, (6, 1)):
    t.check(build.indexer_logits(t, lengths=(2100, 70), rows=rows, heads=32))
t.check(build.sparse_attention(t, lengths=(3000,), k=2300, pattern="late", batch_invariant=True))
print("checked")
"""
    assert interpret("-c", program).strip() == "checked"


def test_uneven_rows_pass_across_sections_and_runs():
    """With sections of two rows, and then scratch for a few rows at a time."""
    program = """
import torch
import triton.language as tl
from sieveops._conformance import builders as build
from sieveops._conformance.trial import Trial
from sieveops.backends.triton.attention import run
from sieveops.backends.triton.lib import balance

balance.SECTION = tl.constexpr(2)
t = Trial("triton", torch.device("cpu"), "0")
t.check(build.indexer_logits(t, lengths=(9, 3100, 0, 40, 2100), heads=32))
t.check(build.topk(t, rows=3, width=42000, k=500, lengths=(300, 42000, 0)))
t.check(build.sparse_attention(t, format="bf16", dim=64, lengths=(600, 9, 0, 400, 70), pattern="all"))
run.DEFAULT_SCRATCH_BYTES = 90_000
t.check(build.sparse_attention(t, format="bf16", dim=64, lengths=(600, 9, 0, 400, 70), pattern="all", extra={}))
print("checked")
"""
    assert interpret("-c", program).strip() == "checked"


def test_two_variables_are_all_that_a_user_sets():
    program = """
import torch, sieveops as so

scores = torch.tensor([[1.0, 5.0, 2.0, 5.0, 4.0]])
print(so.explain(so.topk, scores, 3).backend, so.topk(scores, 3).tolist())
"""
    assert interpret("-c", program, SIEVEOPS_BACKEND="triton").strip() == "triton [[1, 3, 4]]"
    assert interpret("-c", program, SIEVEOPS_BACKEND="").strip() == "torch [[1, 3, 4]]"
