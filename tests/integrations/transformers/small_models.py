"""A small seeded model of each architecture, with every kind of layer that it has."""

import copy
import inspect
import warnings
from functools import cache

import pytest
import torch
import transformers

from sieveops.integrations.transformers import enable

CACHE = "cache" if "cache" in inspect.signature(transformers.DeepseekV32Model.forward).parameters else "past_key_values"
IS_OLDEST = transformers.__version__.startswith("5.17.")
IMAGE_TOKEN = 99

COMMON = {
    "vocab_size": 104,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "index_n_heads": 24,  # with few heads, many scores tie at 0, and the stock model breaks ties arbitrarily
    "index_head_dim": 16,
    "index_topk": 12,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MLA = COMMON | {
    "intermediate_size": 64,
    "mlp_layer_types": ["dense"] * 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
}
SHARING = MLA | {"indexer_types": ["full", "shared", "full"]}
TEXT = {
    "deepseek_v32": MLA,
    "glm_moe_dsa": SHARING,
    "axk2": MLA,
    "hy_v4": SHARING | {"hc_mult": 2},
    "hy_v4_vl": SHARING
    | {"hc_mult": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "mistral_large4": MLA
    | {
        "num_hidden_layers": 4,
        "mlp_layer_types": ["dense"] * 4,
        "indexer_types": ["full", "full", "full", "shared"],
        "no_rope_layers": [1, 0, 1, 0],
        "kv_source_layers": [0, 1, 0, 1],
    },
    "dots3_note": MLA
    | {
        "layer_types": ["indexed_attention", "sliding_attention", "full_attention"],
        "use_dsa": None,
        "head_dim": 20,
        "sliding_window": 9,
        **{f"swa_{name}": 2 for name in ("num_attention_heads", "num_key_value_heads")},
        **{"swa_q_lora_rank": 16, "swa_kv_lora_rank": 40, "swa_head_dim": 18},
        **{"swa_qk_nope_head_dim": 14, "swa_v_head_dim": 6},
    },
    "glm5_next": MLA
    | {
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"],
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        **{"linear_head_dim": 8, "linear_num_heads": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2},
    },
    "deepseek_v4": COMMON
    | {
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "mlp_layer_types": ["moe"] * 3,
        **{"num_attention_heads": 4, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32},
        **{"sliding_window": 9, "index_topk": 5, "o_groups": 2, "o_lora_rank": 12},
        **{"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        **{"hc_mult": 2, "hc_sinkhorn_iters": 2},
    },
}

_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_AUDIO = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "hy_v4_vl": {"vision_config": _VIT | {"out_hidden_size": 48, "max_image_size": 16}},
    "mistral_large4": {"vision_config": _VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 16}},
    "glm5_next": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
        | {"out_hidden_size": 48, "projection_intermediate_size": 16, "temporal_patch_size": 1},
        "video_token_id": 100,
        "video_start_token_id": 101,
        "video_end_token_id": 102,
    },
    "dots3_note": {
        "vision_config": _VIT | {"adapter_in_dim": 16, "adapter_out_dim": 48, "mlp_layer_types": ["dense"]},
        "audio_config": _AUDIO | {"adapter_input_size": 16, "adapter_out_dim": 48, "downsample_hidden_size": 4},
    },
}
FAMILIES = list(TEXT)
POOLED = ("deepseek_v4", "glm5_next")
WIDE_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "initializer_range": 0.05}


def make_config(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    text = copy.deepcopy(TEXT[family] | changes)
    if family not in TOWERS:
        return transformers.CONFIG_MAPPING[family](**text)
    towers = copy.deepcopy(TOWERS[family])
    for tower in towers.values():
        if isinstance(tower, dict) and "out_hidden_size" in tower:
            tower["out_hidden_size"] = text["hidden_size"]
        elif isinstance(tower, dict) and "adapter_out_dim" in tower:
            tower["adapter_out_dim"] = text["hidden_size"]
    return transformers.CONFIG_MAPPING[family](text_config=text, image_token_id=IMAGE_TOKEN, **towers)


def make_stock(family="deepseek_v32", **changes):
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText if family in TOWERS else transformers.AutoModelForCausalLM
    model = auto.from_config(make_config(family, **changes), dtype=torch.float32).eval()
    # Norms, biases, sinks and pools' gates start as ones or zeros, which would hide their misuse.
    for name, weight in model.named_parameters():
        if ".self_attn." in name and weight.min() == weight.max():
            weight.data += torch.randn_like(weight) * (0.3 if weight.numel() < 1e4 else 0.02)
    model.get_input_embeddings().weight.data[0].normal_(0, 0.15)  # zeros would make all of a row's scores tie
    return model


def make_pair(family="deepseek_v32", *, fp8=False, **changes):
    """A stock model, and a copy of it on sieveops."""
    stock = make_stock(family, **changes)
    return stock, enable(copy.deepcopy(stock), fp8=fp8)


shared_pair = cache(make_pair)  # for tests that change neither model


def trainable_pair(family="deepseek_v32"):
    return [copy.deepcopy(model).train() for model in shared_pair(family)]


def quick_for(*quick, among=FAMILIES):
    """Parameters for every family, of which the default tests take these."""
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in FAMILIES if each in among]


def checkpointed(model, use_reentrant=False):
    with warnings.catch_warnings(action="ignore"):  # later releases have another name for it
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


def attention_modules(model):
    return [layer.self_attn for layer in model.get_decoder().layers if not hasattr(layer.self_attn, "conv1d")]


def prompts(*lengths, device="cpu"):
    """Left-padded."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def labelled(inputs):
    """No label is foretold from padding, whose outputs are not the stock model's."""
    is_counted = inputs["attention_mask"] * inputs["attention_mask"].roll(1, 1)
    return inputs | {"labels": inputs["input_ids"].masked_fill(is_counted == 0, -100)}


def gradients(model, inputs=None):
    """Of the loss for these inputs, or as they stand."""
    if inputs is not None:
        model.zero_grad()
        model(**inputs).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def same_gradients(got, want):
    """Each element is within 2e-4 of its parameter's largest, or of a thousandth of the model's."""
    assert got.keys() == want.keys()
    floor = 1e-3 * max(each.abs().max() for each in want.values())
    scales = {name: each.abs().max().clamp(min=floor) for name, each in want.items()}
    scaled = ({name: each[name] / scales[name] for name in want} for each in (got, want))
    torch.testing.assert_close(*scaled, atol=2e-4, rtol=0)


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)


def relative_error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())
