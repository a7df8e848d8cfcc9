"""What the engines' plugins share, on a made-up engine."""

import sys

import pytest

from sieveops.integrations._engines import Engine, NotServedError, Patch, digest_of

ENGINE = Engine("Toy", "SIEVEOPS_TOY", ["1.2.0"])
SOURCE = """
def score():
    return 1

class Layer:
    def attend(self):
        return 2
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy_engine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("toy_engine")
    del sys.modules["toy_engine"]


def negating(target):
    return Patch(target, digest_of(target), lambda stock: lambda *args: -stock(*args))


@pytest.mark.parametrize(("value", "on"), [("", False), ("0", False), ("1", True), (" True ", True)])
def test_the_switch(monkeypatch, value, on):
    monkeypatch.setenv("SIEVEOPS_TOY", value)
    assert ENGINE.is_switched_on() is on


def test_a_mistyped_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("SIEVEOPS_TOY", "triton")
    with pytest.raises(ValueError, match="SIEVEOPS_TOY must be 1 or 0, got 'triton'"):
        ENGINE.is_switched_on()


@pytest.mark.parametrize("version", ["1.2.1", "1.2.0rc1", "1.2.0.dev3+gabc"])
def test_only_tested_releases_are_served(version):
    ENGINE.check_release("1.2.0+cu129")
    with pytest.raises(NotServedError, match=r"Toy 1\.2.*tested with 1\.2\.0\. Unset SIEVEOPS_TOY"):
        ENGINE.check_release(version)


def test_patches_replace_functions_and_methods(toy):
    ENGINE.apply([negating("toy_engine:score"), negating("toy_engine:Layer.attend")])
    assert (toy.score(), toy.Layer().attend()) == (-1, -2)


@pytest.mark.parametrize("target", ["toy_engine:Layer.attend", "toy_engine:gone", "toy_engine_gone:score"])
def test_nothing_is_patched_if_a_target_has_changed(toy, target):
    patches = [negating("toy_engine:score"), Patch(target, digest_of("toy_engine:Layer.attend"))]
    toy.Layer.attend = lambda self: 3
    with pytest.raises(NotServedError, match=f"differs from the tested release in {target}"):
        ENGINE.apply(patches)
    assert toy.score() == 1


def test_the_start_up_line_groups_ops_by_backend():
    line = ENGINE.start_up_line([("store", "triton"), ("topk", "torch"), ("gather", "triton"), ("store", "triton")])
    assert line.endswith("serves Toy: store, gather on triton; topk on torch")
