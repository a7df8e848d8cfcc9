"""Kernels that one process has compiled are found by the next, whatever the order of its calls."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from sieveops._cli import main, warmup
from sieveops.backends.triton import TritonBackend, implementation
from sieveops.backends.triton.attention import results
from sieveops.backends.triton.lib import replay
from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.dispatch import Support
from tests.backends.triton.gate.checks import DEMANDING, Recorder, checked_call, launches_of

ROOT = Path(__file__).parents[3]
NAMES = ["store", "topk", "logits/fp8", "attention/quantized"]


def disk_keys(names):
    keys = {}
    for name in names:
        contract, record = checked_call(DEMANDING[name])
        with mock.patch.object(triton, "compile", lambda source, *_: source.hash()):
            keys[name] = [
                each.compile("sm90") for each in launches_of(implementation(contract.name), record, CHIPS["sm90"])
            ]
    return sorted(keys.items())


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_disk_keys_are_the_same_in_another_process_and_order():
    program = "from tests.backends.triton.test_warmup import NAMES, disk_keys; print(disk_keys(NAMES[::-1]))"
    assert python("-c", program).strip() == str(disk_keys(NAMES))


def test_disk_key_follows_a_constant_that_only_a_helper_reads(monkeypatch):
    before = disk_keys(NAMES)
    monkeypatch.setattr(results, "LN_2", tl.constexpr(0.7))
    assert [name for (name, old), (_, new) in zip(before, disk_keys(NAMES), strict=True) if old != new] == NAMES[-1:]


SERVING = """
import torch, sieveops as so
from sieveops.compat import deep_gemm, flash_mla

def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

def ints(*values):
    return torch.tensor(values, device="cuda", dtype=torch.int32)

cache, keys = (so.PagedCache.zeros(name, 50, 64, device="cuda") for name in ("fp8_ds_v4", "fp8_index"))
lengths, table = ints(700, 31, 3000), torch.randint(50, (3, 900), device="cuda", dtype=torch.int32)
batch, sink = so.Batch.causal(lengths, table), normal(8).float()
for rows in (3, 15):
    picks = torch.randint(700, (rows, 512), device="cuda", dtype=torch.int32)
    extra = dict(extra_cache=cache, extra_indices=picks, extra_batch=batch, sink=sink)
    so.sparse_attention(normal(rows, 8, 512), cache, picks[:, :128], 0.1, batch=batch, **extra)
    q, weights = so.quantize_query(normal(rows, 64, 128), normal(rows, 64))
    so.indexer_topk(q, weights, keys, batch, 512)
    so.window_indices(lengths.long(), 128)
    for each in (keys, cache):
        so.store(each, normal(rows, each.dim), torch.arange(rows, device="cuda"))
starts, ends = ints(*range(15)), ints(*range(900, 915))
packed = (normal(999, 128).to(q.dtype), normal(999).float().abs())
so.topk(deep_gemm.fp8_mqa_logits(q, packed, weights, starts, ends), 512, lengths=ends - starts, column_starts=starts)
flash_mla.flash_mla_sparse_fwd(normal(15, 8, 512), normal(999, 1, 512), picks[:, None], 0.1, attn_sink=sink)
torch.cuda.synchronize()
"""


def test_warmup_launches_every_kernel_that_serving_does(env, monkeypatch):
    recorder = Recorder(CHIPS["sm90"])
    monkeypatch.setattr(TritonBackend, "supports_combination", lambda self, combination: Support.yes())
    monkeypatch.setattr(replay, "prepare", lambda function, _: lambda call: function(call, recorder))
    monkeypatch.setattr(warmup, "_BATCHES", ((2, 1), (2, 4)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    env(SIEVEOPS_BACKEND="triton")
    assert main(["warmup", "--model=deepseek-v4-flash", "--tp=8", "--device=cpu"]) == 0
    warm, recorder.launches = {launch.variant() for launch in recorder.launches}, []
    exec(SERVING.replace('"cuda"', '"cpu"'), {})
    assert recorder.launches
    assert [launch.kernel.__name__ for launch in recorder.launches if launch.variant() not in warm] == []


@pytest.mark.gpu
def test_nothing_compiles_in_a_new_process_after_warmup(tmp_path):
    variables = {"SIEVEOPS_BACKEND": "triton", "TRITON_CACHE_DIR": str(tmp_path)}
    assert "calls on triton" in python("-m", "sieveops", "warmup", "--model=deepseek-v4-flash", "--tp=8", **variables)
    warm = set(tmp_path.rglob("*"))
    python("-c", SERVING, **variables)
    assert warm and set(tmp_path.rglob("*")) == warm
