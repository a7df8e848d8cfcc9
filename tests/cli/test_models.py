import json
from dataclasses import replace

import pytest
import torch

from sieveops._cli.models import find_model
from sieveops._models import MODELS, PUBLISHED
from sieveops._ops.catalog import OPS
from sieveops.dispatch import Support, backends

MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 2048}
GLM = MLA | {"model_type": "glm_moe_dsa", "num_attention_heads": 64, "index_n_heads": 32, "head_dim": 192}
V4 = {"model_type": "deepseek_v4", "head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128}
V4 |= {"num_attention_heads": 64, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
KIMI_INDEXER = {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}
CONFIGS = {
    "deepseek-v3.2": MLA | {"model_type": "deepseek_v32", "num_attention_heads": 128, "index_n_heads": 64},
    "deepseek-v4-flash": V4,
    "deepseek-v4-pro": V4 | {"num_attention_heads": 128, "index_topk": 1024},
    "deepseek-v4.1": {
        "text_config": V4 | {"model_type": "deepseek_v41_text", "index_n_heads": 32, "candidate_topk_blocks": 2048},
        "vision_config": {"num_attention_heads": 16},
    },
    "glm-5.2": GLM | {"index_topk_pattern": None, "index_kpool": None},
    "glm5next": {"text_config": GLM | {"qk_rope_head_dim": 0, "index_kpool": 4}},
    "kimi-k3.1": {
        "text_config": {
            "num_attention_heads": 96,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "dsa_config": KIMI_INDEXER,
        }
    },
    "longcat-2": GLM | {"model_type": "longcat_flash", "index_init_tokens": 16, "index_local_tokens": 1024},
}


def save(folder, config, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    return str(folder / "config.json")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("zai-org/GLM-5.1", "glm-5"),
        ("zai-org/GLM-5.2-FP8", "glm-5"),
        ("/nowhere/GLM_5/", "glm-5"),
        ("models--nvidia--GLM-5.3-NVFP4", "glm-5"),
        ("zai-org/GLM-5.3-Flash-FP8", "glm5next"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "deepseek-v3.2"),
        ("deepseek-ai/DeepSeek-V4-Flash-0731", "deepseek-v4-flash"),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "deepseek-v4.1"),
        ("mistralai/Mistral-Large-4-1T-A52B", "mistral-large-4"),
        ("dots-studio/dots3-note-prev", "dots3-note"),
        ("tencent/Hy4", "hy4"),
        ("tencent/Hy4-preview", "hy4-preview"),
        ("LongCat-2.0", "longcat-2"),
        ("skt/A.X-K2", "a.x-k2"),
    ],
)
def test_a_published_name(text, name):
    assert find_model(text) == PUBLISHED[name]


@pytest.mark.parametrize("text", ["", "deepseek-ai/DeepSeek-V3", "DeepSeek-V4", "GLM-5.9", "glm-50", "x" * 5000])
def test_a_near_miss_is_not_guessed(text):
    with pytest.raises(ValueError, match="or one of"):
        find_model(text)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_what_its_name_gives(name, tmp_path):
    assert find_model(save(tmp_path, CONFIGS[name])) == find_model(str(tmp_path)) == PUBLISHED[name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "my model", GLM | {"_name_or_path": "智谱/GLM"}, encoding)
    assert find_model("~/my model") == PUBLISHED["glm-5"]


def test_a_folders_config_counts_before_its_name(tmp_path):
    folder = tmp_path / "DeepSeek-V3.2"
    folder.mkdir()
    assert find_model(str(folder)) == PUBLISHED["deepseek-v3.2"]
    save(folder, GLM | {"num_attention_heads": 6, "kv_lora_rank": 96})
    assert find_model(str(folder)) == replace(PUBLISHED["glm-5"], heads=6, latent_dim=96, kv_format="bf16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "cannot read"),
        ("[1]", "must hold a JSON object"),
        ('{"model_type": "gpt2"}', "has no index_topk"),
        (json.dumps(GLM | {"kv_lora_rank": None}), "has no kv_lora_rank"),
        (json.dumps(GLM | {"index_topk": "2048"}), "index_topk in"),
        (json.dumps(GLM | {"num_attention_heads": 0}), "num_attention_heads in"),
    ],
)
def test_a_bad_config_gets_one_line_that_names_the_cause(cli, content, message, tmp_path):
    path = tmp_path / "GLM-5-config.json"
    if content is not None:
        path.write_text(content)
    (line,) = cli(f"warmup --model {path} --device cpu", 2).splitlines()
    assert message in line
    assert str(path) in line


@pytest.fixture
def asked(add_backend):
    """The combinations that reach a backend which takes every call, and does nothing."""
    asked, idle = [], {op: lambda *_: None for op in OPS}
    features = frozenset(feature for op in OPS.values() for feature, _ in op.record.features)
    knows = {"features": features, "elements": backends()["torch"].elements}
    add_backend("spy", (), supports_combination=lambda _, each: asked.append(each) or Support.yes(9), **knows, **idle)
    return asked


def assert_are_the_models(asked, model, blocks):
    attention, indexer = ([each for each in asked if each.op == op] for op in ("sparse_attention", "indexer_topk"))
    assert {(each.heads, each.dim) for each in attention} == {(model.heads // 8, model.dim)}
    assert model.kv_format in {each.format for each in attention}
    assert {(each.heads, each.k) for each in indexer} == {(model.index_heads, model.k)}
    features = set().union(*(each.features for each in attention + indexer))
    own = {"sink": model.sink, "extra_cache": model.window, "keep_last": model.keep_last, blocks: model.top_blocks}
    assert features & own.keys() == {feature for feature, value in own.items() if value}


@pytest.mark.parametrize("name", PUBLISHED)
def test_explain_asks_about_the_models_own_calls(cli, asked, name):
    for op in OPS:
        assert json.loads(cli(f"explain {op} --model {name} --tp 8 --hardware cpu --json"))["backend"] == "spy"
    assert_are_the_models(asked, PUBLISHED[name], "within")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, model in PUBLISHED.items() if model not in MODELS.values()])
def test_warmup_makes_a_relatives_own_calls(cli, asked, name):
    assert "calls on spy" in cli(f"warmup --model {name} --tp 8 --device cpu")
    assert_are_the_models(asked, PUBLISHED[name], "top_blocks")


@pytest.mark.slow
def test_warmup_makes_the_calls_of_each_kind_of_layer_with_pools(cli, asked):
    cli("warmup --model deepseek-v4-flash --tp 8 --device cpu")
    attention = {each.features & {"extra_cache", "no_indices"} for each in asked if "sink" in each.features}
    assert sorted(map(len, attention)) == [0, 1, 2]
    cli("warmup --model glm5next --tp 8 --device cpu")
    stores = {(each.format, each.dim, "norm" in each.features) for each in asked if each.dtype == torch.float32}
    assert stores >= {("fp32", 2048, False), ("fp8_ds_v4", 512, True), ("fp8_index", 128, False)}
    assert any((each.format, each.dim) == ("fp32", 256) and "norm" in each.features for each in asked)


def test_v41s_own_window_format_brings_that_of_its_compressed_rows(cli, asked):
    cli("explain sparse_attention --model deepseek-ai/DeepSeek-V4.1-Flash --format fp8_ds_v41")
    assert [(each.format, each.extra_cache.format) for each in asked] == [("fp8_ds_v41", "fp4_ds_v41")]


@pytest.mark.parametrize(
    ("model", "dim", "value_dim"),
    [("glm-5", 512, 512), ("dots3-note", 1088, 1024), ("glm5next", 576, 512), ("deepseek-v4-flash", 576, 512)],
)
def test_the_values_of_rows_of_another_width(cli, asked, model, dim, value_dim):
    cli(f"explain sparse_attention --model {model} --format bf16 --dim {dim}")
    assert [(each.dim, each.value_dim) for each in asked] == [(dim, value_dim)]


def test_warmup_takes_a_config_of_any_shape(cli, tmp_path):
    config = save(tmp_path, GLM | {"num_attention_heads": 3, "kv_lora_rank": 24, "index_head_dim": 80})
    assert "nothing to compile" in cli(f"warmup --model {config} --device cpu")
