import json
from itertools import product

import pytest
import torch

import sieveops as so
from sieveops._cli import COMMANDS
from sieveops._data.formats import FORMATS
from sieveops._models import MODELS
from sieveops._ops.catalog import OPS
from sieveops.backends.cuda import jit
from sieveops.bench.case import Case
from sieveops.bench.layer import make_layers
from sieveops.dispatch import Support, backends


def test_help(cli):
    assert all(command in cli("") for command in COMMANDS)
    for command in COMMANDS:
        assert f"usage: sieveops {command}" in cli(f"{command} --help")


def test_demo(cli, device):
    printed = cli(f"demo --device {device}")
    assert "relative error" in printed
    assert "indexer_topk + sparse_attention:" in printed


def test_demo_fails_on_a_wrong_result(cli, add_backend):
    add_backend("wrong", ops=(), answer=Support.yes(99), quantize_query=lambda self, call: call.out.zero_())
    assert "FAILED" in cli("demo --device cpu", 1)


def test_info_lists_every_backend(cli, device):
    printed = cli(f"info --device {device}")
    assert all(f"  {name} " in printed and backend.verification in printed for name, backend in backends().items())


@pytest.mark.parametrize("op", OPS)
def test_explain_answers_for_every_format(cli, op):
    for format in FORMATS:
        answer = json.loads(cli(f"explain {op} --hardware cpu --format {format} --json"))
        assert answer["backend"] == "torch"
        assert {each["name"] for each in answer["candidates"]} == set(backends())
        assert all(each["supported"] or each["reasons"] for each in answer["candidates"])


def test_explain_passes_its_shape_to_selection(cli, add_backend):
    def describe(self, c):
        return Support.no(f"{c.hardware.name} {c.format} {c.heads} {c.dim} {c.page_size} {c.k}")

    add_backend("echo", ops=("sparse_attention",), supports_combination=describe)
    printed = cli("explain sparse_attention --hardware SM89 --heads 12 --dim 512 --page-size 3 --k 7")
    assert "sm89 fp8_ds_mla 12 512 3 7" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain top_k", "invalid choice"),
        ("explain topk --k 0", "from 1 to"),
        ("explain topk --backend cudda", "unknown backend 'cudda'"),
        ("explain store --format fp8_index --dim 96", "must be 128 or 64 or 32, got 96"),
        ("demo --device cuda:99", "is not on this machine"),
        ("info --device gpu", "is not a device"),
        ("warmup --model gpt2", "deepseek-v3.2"),
        ("warmup --model glm-5 --tp 3", "must divide glm-5's 64 heads"),
    ],
)
def test_bad_arguments(cli, line, message):
    assert message in cli(line, 2)


def test_warmup_on_a_cpu_has_nothing_to_compile(cli):
    assert "nothing to compile" in cli("warmup --model zai-org/GLM-5 --tp 8 --device cpu")


@pytest.mark.parametrize("model", MODELS)
def test_warmup_reaches_every_class_of_batch_at_the_models_shapes(cli, add_backend, model):
    asked, shape = [], MODELS[model]
    ops = [op for op in OPS if op not in ("indexer_logits", "topk")]
    idle = {op: lambda *_: None for op in ops}
    add_backend("spy", ops=(), supports_combination=lambda _, each: asked.append(each) or Support.yes(9), **idle)
    assert "calls on spy" in cli(f"warmup --model {model} --tp 8 --device cpu")
    attention = [each for each in asked if each.op == "sparse_attention"]
    assert {(each.heads, each.dim, each.format) for each in attention} == {
        (shape.heads // 8, shape.dim, format) for format in (shape.kv_format, "bf16")
    }
    assert {each.rows for each in attention} == {"few", "some", "many"}
    assert {(each.heads, each.k) for each in asked if each.op == "indexer_topk"} == {(shape.index_heads, shape.k)}
    fused = {(each.op, each.dim) for each in asked if each.features & {"norm", "hadamard"}}
    assert {("store", shape.dim), ("store", 128), ("quantize_query", 128), ("transform", 1536)} <= fused


def test_warmup_pairs_deepseek_v41s_own_formats(cli, add_backend):
    asked, idle = [], {op: lambda *_: None for op in OPS}
    answer = {"supports_combination": lambda _, each: asked.append(each) or Support.yes(9)}
    add_backend("spy", ops=(), elements=backends()["torch"].elements, **answer, **idle)
    cli("warmup --model deepseek-v4.1 --tp 8 --format fp8_ds_v41 --index-format fp4_index --device cpu")
    assert {(each.format, each.extra_cache.format) for each in asked if each.extra_cache} == {
        ("fp8_ds_v41", "fp4_ds_v41")
    }
    assert any({"fp4", "rotary"} <= each.features for each in asked)


@pytest.mark.gpu
@pytest.mark.sm90
def test_nothing_is_compiled_after_warmup(cli, monkeypatch):
    assert "calls on cuda_sm90" in cli("warmup --model deepseek-v3.2 --tp 1 8")
    monkeypatch.setattr(jit, "compile_kernel", lambda spec, chip: pytest.fail(f"warmup left out {spec}"))
    cache, keys = (so.PagedCache.zeros(format, 99, 64, device="cuda") for format in ("fp8_ds_mla", "fp8_index"))
    for rows in (3, 700):
        for layer in make_layers(Case("layer", rows, heads=16), 1, torch.device("cuda")):
            layer.run(None)
    for requests, rows_each, pages, heads in product((1, 3, 17, 70), (1, 2, 5, 33), (1, 77, 2500), (16, 128)):
        rows, table = requests * rows_each, torch.randint(99, (requests, pages), dtype=torch.int32, device="cuda")
        batch, q = so.Batch.causal(table[:, 0] * 50, table), torch.randn(rows, 128, 576, device="cuda").bfloat16()
        so.store(cache, q[:, 0], torch.arange(rows, device="cuda"))
        positions = so.indexer_topk(*so.quantize_query(q[:, :64, :128], q[:, :64, 0]), keys, batch, 2048)
        assert so.sparse_attention(q[:, :heads], cache, positions, 0.1, batch=batch).isfinite().all()
