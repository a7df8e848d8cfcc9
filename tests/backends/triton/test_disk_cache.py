"""A damaged or unwritable Triton cache costs a compilation and a warning, and no more."""

import pytest
import torch
import triton

from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.lib.disk_cache import despite_cache
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.backends.triton.lib.tensor_view import strided
from sieveops.backends.triton.small.indices import _window_kernel


def window_launch(device="cpu"):
    lengths = torch.tensor([5], dtype=torch.int32, device=device)
    return Launch(_window_kernel, (1,), (lengths, 2, strided(lengths.new_empty(1, 2))))


def binary(chip="sm80"):
    return despite_cache(lambda: window_launch().compile(chip), load=repr).kernel


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("chip", ["sm80", "sm100", "gfx942"])
def test_sound_cache_is_used_silently(folder, caplog, chip):
    assert binary(chip) == binary(chip)
    assert list(folder.iterdir()) and not caplog.records


@pytest.mark.parametrize("pattern", ["*.cubin", "_window_kernel.json", "__grp__*"])
@pytest.mark.parametrize("kept", [0, 0.98])
def test_truncated_file(folder, pattern, kept):
    whole = binary()
    (file,) = folder.rglob(pattern)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    assert binary() == whole


def test_unwritable_folder_warns_once(folder, caplog):
    folder.write_text("a file, since permissions do not stop root")
    assert binary() == binary() != b""
    assert [str(folder) in record.message for record in caplog.records] == [True]
    assert triton.knobs.cache.dir == str(folder)


@pytest.mark.gpu
def test_kernel_runs_from_an_unwritable_folder(folder):
    folder.write_text("")
    launch = window_launch("cuda")
    Device(CHIPS["sm80"], multiprocessors=1).run(launch)
    assert launch.arguments[2].base.tolist() == [[3, 4]]
