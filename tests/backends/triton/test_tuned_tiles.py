"""Tuned tiles reach the kernels that they were tuned for, and a file that cannot be trusted costs a warning."""

import json
import re

import pytest

from sieveops.backends.triton import implementation
from sieveops.backends.triton.lib import tuned_tiles
from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.lib.tuned_tiles import load_tiles, save_tiles, tiles_file
from tests.backends.triton.gate.checks import Recorder, attending, checked_call

CARD = "NVIDIA A100-SXM4-80GB"
TILES = {"attention, 16 heads of 576 to 512 in bf16, fp8_ds_mla": {"keys": 16, "warps": 2}}


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("SIEVEOPS_CACHE_DIR", str(tmp_path))
    save_tiles(CARD, TILES)
    return tiles_file(CARD)


def warps_of(**params):
    device = Recorder(CHIPS["sm80"])
    device.tuned = load_tiles(CARD)
    implementation("sparse_attention")(checked_call(attending(**params))[1], device)
    return device.launches[0].warps


def test_a_tile_serves_its_own_kernel_at_every_batch_and_no_other():
    assert [warps_of(rows=rows, batch_invariant=on) for rows in (1, 3) for on in (False, True)] == [2] * 4
    assert [warps_of(**other) for other in ({"format": "bf16"}, {"heads": 8}, {"value_dim": 576})] == [4] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_loads(saved, encoding, caplog):
    saved.write_text(json.dumps(json.loads(saved.read_text()), sort_keys=True), encoding=encoding)
    assert load_tiles(CARD) == TILES and not caplog.records


def test_cards_that_share_a_folder_keep_their_own_files(caplog):
    assert load_tiles("AMD Instinct MI300X") == {}
    save_tiles("AMD Instinct MI300X", {})
    assert load_tiles(CARD) == TILES and not caplog.records


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "Expecting value"),
        (lambda text: text[:-9], "line"),
        (lambda text: "[]", "damaged"),
        (lambda text: "{}", "damaged"),
        (lambda text: text.replace('"keys": 16', '"keys": 17'), "damaged"),
        (lambda text: text.replace("A100", "A30"), "for card NVIDIA A30"),
        (lambda text: re.sub('"triton": ".*"', '"triton": "3.0.0"', text), "for triton 3.0.0"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_ignored(saved, caplog, change, cause):
    saved.write_text(change(saved.read_text()))
    assert warps_of() == 4
    (warning,) = caplog.messages
    assert str(saved) in warning and cause in warning


def test_another_releases_file_is_ignored(monkeypatch, caplog):
    monkeypatch.setattr(tuned_tiles, "__version__", "99.0")
    assert load_tiles(CARD) == {}
    assert "and this is 99.0" in caplog.text
