"""What holds with or without SGLang."""

import pkgutil
import sys
import tomllib
from pathlib import Path

import pytest


@pytest.fixture
def register(monkeypatch):
    """The entry point, in a process that cannot import SGLang."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    monkeypatch.setitem(sys.modules, "sglang.version", None)
    register = pkgutil.resolve_name(project["entry-points"]["sglang.srt.plugins"]["sieveops"])
    module = sys.modules[register.__module__]
    monkeypatch.setattr(module, "_install", module._install.__wrapped__)  # as if for the first time
    return register


def test_only_the_switch_makes_it_import_sglang(register, monkeypatch):
    monkeypatch.delenv("SIEVEOPS_SGLANG", raising=False)
    register()
    monkeypatch.setenv("SIEVEOPS_SGLANG", "1")
    with pytest.raises(SystemExit, match=r"sieveops cannot start in SGLang: ModuleNotFoundError.*sglang\.version"):
        register()
