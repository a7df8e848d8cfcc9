"""What the Ascend backends answer, on assumed chips and on machines that lack something."""

import json
import sys
from unittest import mock

import pytest
import torch

import sieveops as so
from sieveops._cli import main
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._models import MODELS
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape
from sieveops.backends.ascend import vendor
from sieveops.dispatch import Hardware
from tests.backends.ascend import scenes
from tests.backends.ascend.simulator import on_cpu, on_wheel
from tests.backends.ascend.simulator.schemas import RELEASES

pytestmark = pytest.mark.skipif(bool(on_wheel.SOC), reason="needs an environment without torch_npu")
CHIPS = ("a2", "a3", "a5")


def reasons(explanation, name):
    return "; ".join(next(each.reasons for each in explanation.candidates if each.name == name))


def explain_attention(**options):
    arguments, batch = scenes.attention()
    return so.explain(so.sparse_attention, *arguments, batch=batch, **options)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("chip", CHIPS)
def test_explain_shows_the_vendors_ops_for_every_model(chip, model, capsys):
    def explain(op, *flags):
        assert main(["explain", op, "--hardware", chip, "--json", *map(str, flags)]) == 0
        answer = json.loads(capsys.readouterr().out)
        assert answer["backend"] == f"ascend_{chip}"
        return " ".join(answer["candidates"][0]["reasons"])

    for heads in (model.heads, model.heads // 8):
        for format in ((), ("--format", model.kv_format)):
            flags = ("--heads", heads, "--dim", model.dim, "--k", model.attended, *format)
            assert "the vendor's" in explain("sparse_attention", *flags)
    assert "breaks ties" in explain("indexer_topk", "--heads", model.index_heads, "--k", model.k)


@pytest.mark.parametrize("chip", CHIPS)
def test_every_op_is_served_by_its_own_chips_backend_alone(chip):
    for op in OPS:
        candidates = explain_sample(op, KNOWN_HARDWARE[chip], Shape()).candidates
        assert [each.name for each in candidates if each.supported] == [f"ascend_{chip}", "torch"]


@pytest.mark.parametrize(
    ("op", "shape", "reason"),
    [
        ("sparse_attention", Shape(heads=129), "at most 128 heads, got 129"),
        ("sparse_attention", Shape(format="bf16", dim=320), "got 320"),
        ("indexer_topk", Shape(format="fp8_index_split"), "not fused: the vendor's indexer reads"),
        ("indexer_topk", Shape(heads=65), "at most 64 heads, got 65"),
        ("indexer_topk", Shape(page_size=24), "got 24"),
        ("indexer_topk", Shape(k=4096), "k up to 2048, got 4096"),
        ("topk", Shape(), "runs as PyTorch ops"),
    ],
)
def test_reasons_name_the_value(op, shape, reason):
    assert reason in reasons(explain_sample(op, KNOWN_HARDWARE["a2"], shape), "ascend_a2")


@pytest.mark.parametrize(
    ("cann", "format", "is_padded"),
    [
        ("8.5.0", "bf16", True),
        ("9.0.0", "bf16", False),
        ("9.0.0.beta1", "int8_index_split", True),
        ("9.1.0", "int8_index_split", False),
    ],
)
def test_index_heads_are_padded_as_the_release_of_cann_needs(cann, format, is_padded):
    cache, batch = scenes.mixed_batch(format, dim=128)
    arguments = (*scenes.index_query(cache, 6, heads=32), cache, batch, 16)
    with on_cpu.simulate("a2", cann=cann) as kernels:
        notes = reasons(so.explain(so.indexer_topk, *arguments), "ascend_a2")
        so.indexer_topk(*arguments)
    assert kernels.launches and ("32 heads are padded to 64" in notes) == is_padded


def test_an_unknown_soc_falls_to_torch_and_says_what_to_do():
    explanation = explain_sample("sparse_attention", Hardware("npu", "npu", soc=202), Shape())
    assert explanation.backend == "torch"
    assert "SoC 202" in reasons(explanation, "ascend_a2") and "SIEVEOPS_BACKEND=torch" in str(explanation)


def test_a_missing_torch_npu_says_how_to_install_it(capsys):
    with on_cpu.simulate("a2"):
        sys.modules["torch_npu"] = None
        assert 'pip install ".[ascend]"' in reasons(explain_attention(), "ascend_a2")
        assert main(["info", "--device", "npu"]) == 2
    assert 'pip install ".[ascend]"' in capsys.readouterr().err


def test_an_old_torch_npu_says_to_upgrade():
    without_lse = [text.replace(", bool return_softmax_lse=False", "") for text in RELEASES["2.9.0"]]
    for schemas, missing in (([], "has no npu_sparse_flash_attention"), (without_lse, "lacks return_softmax_lse")):
        with on_cpu.simulate("a2", schemas):
            assert f"{missing}: upgrade" in reasons(explain_attention(), "ascend_a2")


def test_an_old_cann_is_named_and_everything_still_runs():
    with on_cpu.simulate("a2") as kernels, mock.patch.object(vendor, "has_kernel", return_value=False):
        explanation = explain_attention()
        assert explanation.backend == "torch"
        assert "aclnnSparseFlashAttention: install the CANN" in reasons(explanation, "ascend_a2")
        cache = so.PagedCache.zeros("bf16", 1, 16, dim=8)
        so.store(cache, torch.ones(1, 8), scenes.ints([3]), backend="ascend")
        out, _ = so.merge_partials(torch.ones(2, 1, 1, 8), torch.zeros(2, 1, 1), backend="ascend")
    assert cache.planes[0].sum() == out.sum() == 8 and not kernels.launches


def test_kernels_are_looked_for_in_canns_libraries(tmp_path, monkeypatch):
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libopapi_broken.so").write_text("not a library")
    (tmp_path / "lib64/libopapi_transformer.so").symlink_to(torch._C.__file__)
    assert not vendor.has_kernel("PyInit__C")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert vendor.has_kernel("PyInit__C") and not vendor.has_kernel("aclnnLightningIndexer")
