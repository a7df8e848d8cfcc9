"""`sieveops tune`: on a CPU with a stand-in for the kernels and the clock, and whole on a GPU."""

import re
from types import SimpleNamespace

import pytest
import torch

import sieveops as so
from sieveops._cli import tune, workloads
from sieveops._cli.deployment import Deployment
from sieveops._models import Model
from sieveops.backends.triton import implementation, tuning
from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.lib.launch import Launch, device_for
from sieveops.conformance import compare
from sieveops.dispatch import backends

SM80, SM90 = CHIPS["sm80"], CHIPS["sm90"]
TINY = Model(heads=16, latent_dim=48, rope_dim=16, index_heads=4, k=32, attended=32, kv_format="bf16", index_dim=32)


@pytest.fixture
def small_workloads(monkeypatch):
    sizes = {"_LATENT_TOKENS": 256, "_INDEX_TOKENS": 256, "_CONTEXT": 128, "_ATTENDING_ROWS": (2,)}
    for name, value in (sizes | {"_DECODE_BATCHES": ((2, 1),), "_PREFILL_BATCHES": ((1, 4),)}).items():
        monkeypatch.setattr(workloads, name, value)
    deployment = Deployment(TINY, torch.device("cpu"), [16], "bf16", "bf16", "fp8_index", 64)
    return {each.kind: each for each in workloads.workloads(deployment)}


@pytest.fixture
def tune_on_paper(small_workloads, monkeypatch):
    """Tunes with the real choice of kernel, `torch`'s results changed by `spoil`, and times from `seconds`."""
    tryout = tuning.Tryout(SM90, 100)

    def run(kind, seconds, spoil=lambda tile, out: None, start=SM90):
        def stand_in(op):
            def function(record, device):
                if device.held is not None:
                    return implementation(op)(record, device)
                getattr(backends()["torch"], op)(record)
                spoil(device.candidate, record.out)

            return function

        clock = SimpleNamespace(replay=lambda count: [seconds(tryout.candidate)])
        monkeypatch.setattr(tune, "implementation", stand_in)
        monkeypatch.setattr(tune, "GraphClock", lambda calls, device: clock)
        monkeypatch.setattr(Launch, "compile", lambda self: None)
        (tile,) = tune.tune_kernel(small_workloads[kind], tryout, start).values()
        return tile

    return run


def test_the_fastest_tile_that_runs_and_is_right_wins(tune_on_paper, capsys):
    def spoil(tile, out):
        if tile.keys == 64:
            raise RuntimeError("out of shared memory")
        out[0, 0, 0] += tile.programs == 3

    tile = tune_on_paper("attention", lambda tile: 1e-4 / tile.programs / (1 + (tile.keys != 32)), spoil)
    assert (tile["keys"], tile["programs"]) == (16, 2)
    assert re.search(r"25.0 us \(sm90's tile 50.0; \d+ tiles timed, 3 cannot run, [1-9]", capsys.readouterr().out)


def test_a_gain_within_noise_keeps_the_starting_tile(tune_on_paper):
    start = SM80.attention.few_heads
    assert tune_on_paper("attention", lambda tile: 1.0 if tile == start else 0.99, start=SM80) == start._asdict()


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_logits_that_differ_in_their_last_bit_do_not_win(tune_on_paper, kind):
    def spoil(tile, out):
        out.view(torch.int32)[0, 0] += tile.warps == 8

    assert tune_on_paper(kind, lambda tile: 1 / tile.warps, spoil)["warps"] == 4
    assert tune_on_paper(kind, lambda tile: 1 / tile.warps)["warps"] == 8


def test_a_card_on_which_nothing_is_right_is_reported(tune_on_paper):
    with pytest.raises(ValueError, match="fails on this card"):
        tune_on_paper("attention", lambda tile: 1.0, lambda tile, out: out.zero_())


def test_amd_is_offered_nothing_that_is_nvidias():
    assert not any(tile.prefetch or tile.pinned for tile in tuning.attention_tiles(CHIPS["gfx942"], 128))
    assert not any(tile.group_registers for tile in tuning.prefill_tiles(CHIPS["gfx942"]))


def test_a_cpu_is_refused(cli):
    assert "needs an NVIDIA or AMD GPU" in cli("tune --model glm-5 --device cpu", 2)


@pytest.mark.gpu
def test_later_calls_use_what_was_tuned(cli, env, tmp_path, monkeypatch, request):
    def candidates(workload, chip):
        return [chip.attention.few_heads._replace(programs=3)] if workload.kind == "attention" else []

    monkeypatch.setattr(tune, "_candidates", candidates)
    request.addfinalizer(device_for.cache_clear)
    env(SIEVEOPS_CACHE_DIR=str(tmp_path / "new"))
    assert "holds the tiles of 3 kernels" in cli("tune --model deepseek-v3.2 --tp 8")

    device_for.cache_clear()
    q, cache = (
        torch.randn(9, 16, 576, device="cuda").bfloat16(),
        so.PagedCache.zeros("fp8_ds_mla", 9, 64, device="cuda"),
    )
    so.store(cache, torch.randn(576, 576, device="cuda"), torch.arange(576, device="cuda"))
    arguments = (q, cache, torch.randint(576, (9, 2048), device="cuda"), 0.05)
    out = so.sparse_attention(*arguments, batch=None, batch_invariant=True, backend="triton")
    assert "attention, 16 heads of 576 to 512 in bf16, fp8_ds_mla" in device_for(q.device).tuned
    compare.verify(so.sparse_attention, out, *arguments, batch=None)
    alone = so.sparse_attention(
        q[:1], cache, arguments[2][:1], 0.05, batch=None, batch_invariant=True, backend="triton"
    )
    assert torch.equal(alone, out[:1])
