"""What `cuda_sm100` and `triton` answer, for chips that are not present."""

import pytest
import torch

import sieveops as so
from sieveops._data.elements import E4M3
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._dispatch.interface import CacheTraits
from sieveops.backends.cuda.sm100 import ON_HOPPER, Sm100Backend
from sieveops.backends.triton import TritonBackend
from sieveops.backends.triton.lib.chips import chip_for
from sieveops.dispatch import Combination, Hardware

INDEX = CacheTraits("fp8_index", 128, 64, addressing="paged")
LATENT = CacheTraits("fp8_ds_mla", 576, 64)
LOGITS = Combination("indexer_logits", KNOWN_HARDWARE["sm100"], E4M3, torch.float32, INDEX, heads=64, dim=128)
ATTENTION = Combination(
    "sparse_attention", KNOWN_HARDWARE["sm100"], torch.bfloat16, cache=LATENT, heads=12, dim=576, value_dim=512
)


def blackwell(combination, **changes):
    return Sm100Backend().supports_combination(combination._replace(**changes))


@pytest.fixture(autouse=True)
def switch_is_off(monkeypatch):
    monkeypatch.delenv(ON_HOPPER, raising=False)


@pytest.mark.parametrize("chip", KNOWN_HARDWARE)
def test_blackwell_backend_serves_only_blackwell(chip):
    support = blackwell(ATTENTION, hardware=KNOWN_HARDWARE[chip])
    assert support.reasons == (() if chip in ("sm100", "sm103") else (f"needs sm100 or sm103, got {chip}",))


def test_switch_admits_hopper_alone_and_only_when_forced(monkeypatch):
    monkeypatch.setenv(ON_HOPPER, "1")
    support = blackwell(LOGITS, hardware=KNOWN_HARDWARE["sm90"])
    assert support.supported and support.priority < 0
    assert not blackwell(LOGITS, hardware=KNOWN_HARDWARE["sm89"])


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 3, 7, 32])
def test_blackwell_logits_take_any_rows_and_output(rows, out_dtype):
    assert blackwell(LOGITS, rows_per_request=rows, out_dtype=out_dtype).priority == 50


@pytest.mark.parametrize(
    ("combination", "changes", "reason"),
    [
        (LOGITS, {"cache": INDEX._replace(page_size=16)}, "multiple of 64, got 16"),
        (LOGITS, {"cache": INDEX._replace(addressing="packed")}, "one contiguous run"),
        (LOGITS, {"cache": INDEX._replace(alignment=4)}, "16 bytes, got 4"),
        (LOGITS, {"dtype": torch.bfloat16}, "got torch.bfloat16"),
        (LOGITS, {"heads": 65}, "got 65"),
        (ATTENTION, {"dtype": torch.float32}, "got torch.float32"),
        (ATTENTION, {"extra_cache": LATENT._replace(alignment=0)}, "16 bytes, got 0"),
        (ATTENTION, {"value_dim": 37}, "values of 37"),
    ],
)
def test_blackwell_backend_declines_what_triton_then_serves(combination, changes, reason):
    support = blackwell(combination, **changes)
    assert not support and reason in " ".join(support.reasons)
    assert TritonBackend().supports_combination(combination._replace(**changes))


def test_triton_declines_chips_before_ampere():
    support = TritonBackend().supports_combination(LOGITS._replace(hardware=Hardware("sm75", "cuda", assumed=True)))
    assert support.reasons == ("needs sm80 or later, got sm75",)


@pytest.mark.parametrize(
    ("name", "has_e4m3", "shared_bytes"),
    [("sm86", False, 101_376), ("sm103", True, 232_448), ("sm121", True, 101_376), ("gfx90a", False, 65_536)],
)
def test_unlisted_chip_gets_a_relative_that_asks_for_no_more(name, has_e4m3, shared_bytes):
    assert (chip_for(name).has_e4m3, chip_for(name).shared_bytes) == (has_e4m3, shared_bytes)


@pytest.mark.parametrize(
    ("combination", "changes", "advice"),
    [
        (ATTENTION, {"dtype": torch.float32}, "needs a bf16 or fp16 query, got torch.float32"),
        (ATTENTION, {"extra_cache": LATENT._replace(alignment=8)}, "aligned to 16 bytes, got 8"),
        (LOGITS, {"dtype": torch.float32}, "got torch.float32 and fp8_index"),
        (LOGITS, {"op": "indexer_topk", "heads": 129}, "got 129 of 128"),
        (LOGITS, {"dtype": torch.bfloat16}, "one scale each, got torch.bfloat16 and fp8_index"),
        (LOGITS, {"cache": INDEX._replace(format="fp4_index")}, "got torch.float8_e4m3fn and fp4_index"),
    ],
)
def test_triton_says_what_keeps_a_call_off_its_fastest_path(combination, changes, advice):
    assert TritonBackend().supports_combination(combination).reasons == ()
    support = TritonBackend().supports_combination(combination._replace(**changes))
    assert support and [note.endswith(advice) for note in support.reasons] == [True]


@pytest.mark.parametrize(("max_length", "is_noted"), [(None, True), (1024, False)])
def test_triton_says_when_a_wide_table_cuts_the_rows_into_runs(max_length, is_noted):
    batch = so.Batch.causal(torch.tensor([900]), torch.zeros(1, 1024, dtype=torch.int32), max_length=max_length)
    scoring = (torch.zeros(8, 64, 128, dtype=E4M3), torch.zeros(8, 64), so.PagedCache.zeros("fp8_index", 1, 64), batch)
    combination = so.explain(so.indexer_topk, *scoring, 512, max_workspace_bytes=1 << 20).combination
    notes = TritonBackend().supports_combination(combination._replace(hardware=KNOWN_HARDWARE["sm80"])).reasons
    assert ["pass a tight max_length" in note for note in notes] == [True] * is_noted


@pytest.mark.parametrize("op", ["sparse_attention", "indexer_topk"])
def test_triton_answers_for_hardware_alone(op):
    support = TritonBackend().supports_combination(Combination(op, KNOWN_HARDWARE["sm80"]))
    assert support and support.reasons == ()
