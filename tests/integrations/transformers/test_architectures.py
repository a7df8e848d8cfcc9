"""Each architecture gives the stock model's results, with contexts well past k and across the ends of pools."""

import copy

import pytest
import torch
import transformers

from sieveops._cli.models import find_model
from sieveops.integrations.transformers import _step, disable, enable
from tests.integrations.transformers.small_models import (
    CACHE,
    FAMILIES,
    IMAGE_TOKEN,
    IS_OLDEST,
    POOLED,
    TOWERS,
    WIDE_ROWS,
    attention_modules,
    close,
    make_config,
    make_pair,
    make_stock,
    prompts,
    quick_for,
    relative_error,
    shared_pair,
)

STATIC = {"cache_implementation": "static"}
LOOKUP = {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}
MODES = {
    "left-padded": ((62, 5, 33), {}),
    "static": ((62, 21), STATIC),
    "beams": ((62, 20), {"num_beams": 3}),
    "prompt-lookup": ((60,), LOOKUP),
    "greedy": ((60,), {}),
    "one-token": ((1,), {}),
    "sampled": ((40, 20), {"do_sample": True, "num_return_sequences": 2}),
    "no-cache": ((30, 20), {"use_cache": False}),
    "chunked-prefill": ((62, 30), {"prefill_chunk_size": 25}),
    "static-beams": ((62, 20), STATIC | {"num_beams": 2}),
    "static-chunked-prefill": ((62, 30), STATIC | {"prefill_chunk_size": 25}),
    "static-prompt-lookup": ((60,), STATIC | LOOKUP),
}


def is_quick(family, mode):
    """Most modes for plain MLA, and those that move a cache about for the models that keep more in it."""
    return mode in list(MODES)[: 9 if family == "glm_moe_dsa" else 4 if family in POOLED else 1]


def stock_pads(family):
    return not (IS_OLDEST and family == "deepseek_v4")  # which pools padding with the tokens


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("use_cache", "rows_per_chunk"), [(True, 2048), (False, 50)])
def test_forward_gives_the_stock_logits(family, use_cache, rows_per_chunk, monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", rows_per_chunk)
    tokens = prompts(70, 70)["input_ids"]
    stock, ours = (model(tokens, use_cache=use_cache, output_hidden_states=True) for model in shared_pair(family))
    close((ours.logits, ours.hidden_states), (stock.logits, stock.hidden_states))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_picks_matter_to_these_models(family):
    tokens = prompts(70)["input_ids"]
    dense = make_stock(family, index_topk=72)
    assert relative_error(dense(tokens).logits, shared_pair(family)[1](tokens).logits) > 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_may_lie_anywhere(family):
    if IS_OLDEST and family in POOLED:
        pytest.skip("the stock model pools padding with the tokens")
    inputs = prompts(70, 41, 5)
    inputs["attention_mask"][0, 21:27] = inputs["attention_mask"][1, -9:] = 0
    stock, ours = (model(**inputs).logits[inputs["attention_mask"] == 1] for model in shared_pair(family))
    close(ours, stock)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(family, mode, marks=() if is_quick(family, mode) else pytest.mark.slow)
        for family in FAMILIES
        for mode in MODES
    ],
)
def test_generate_gives_the_stock_tokens(family, mode):
    lengths, options = MODES[mode]
    if IS_OLDEST and (("lookup" in mode and family in POOLED) or mode == "static-prompt-lookup"):
        pytest.skip("this release cannot take drafts back")
    if IS_OLDEST and "static" in mode and family == "deepseek_v4":
        pytest.skip("this release has no static cache for V4")
    inputs = prompts(*(lengths if stock_pads(family) else lengths[:1] * len(lengths)))

    def generate(model, options):
        torch.manual_seed(2)
        return model.generate(**inputs, max_new_tokens=8, output_scores=True, return_dict_in_generate=True, **options)

    stock, ours = shared_pair(family)
    # A cache changes no result, and some stock caches cannot be reordered or cropped.
    plain = {name: value for name, value in options.items() if name not in (*STATIC, *LOOKUP)}
    want, got = generate(stock, plain | {"use_cache": "beams" not in mode}), generate(ours, options)
    assert torch.equal(got.sequences, want.sequences)
    close(torch.stack(got.scores), torch.stack(want.scores))


@pytest.mark.parametrize("family", quick_for(*POOLED))
def test_assisted_generation_gives_the_stock_tokens(family):
    if IS_OLDEST and family in POOLED:
        pytest.skip("this release cannot take drafts back")
    (stock, ours), draft = shared_pair(family), make_pair(family, index_topk=4)[1]
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    want = stock.generate(**prompts(60), max_new_tokens=10)
    assert torch.equal(ours.generate(**prompts(60), max_new_tokens=10, assistant_model=draft), want)


def test_drafts_from_the_models_own_first_layers():
    stock, ours = shared_pair("glm_moe_dsa")
    want = stock.generate(**prompts(60), max_new_tokens=6)
    assert torch.equal(ours.generate(**prompts(60), max_new_tokens=6, assistant_early_exit=2), want)


@pytest.mark.parametrize("family", TOWERS)
def test_an_image_in_the_prompt(family):
    inputs = prompts(50)
    inputs["input_ids"][0, 10 : 16 if family == "hy_v4_vl" else 14] = IMAGE_TOKEN  # Hy4 marks the ends of lines
    pixels = torch.randn(16, 12, generator=torch.Generator().manual_seed(3))
    if family == "mistral_large4":
        inputs |= {"pixel_values": pixels.view(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}
    else:
        inputs |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    if family == "hy_v4_vl":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    stock, ours = (copy.deepcopy(model) for model in shared_pair(family))  # Hy4 keeps an image's offset
    close(ours(**inputs).logits, stock(**inputs).logits)
    want = stock.generate(**inputs, max_new_tokens=4)
    assert torch.equal(ours.generate(**inputs, max_new_tokens=4, **STATIC), want)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_base_model_is_enabled_and_disabled(family):
    stock, tokens = shared_pair(family)[0].get_decoder(), prompts(40)["input_ids"]
    want, ours = stock(tokens).last_hidden_state, enable(enable(copy.deepcopy(stock)))
    result = ours.forward(tokens, use_cache=True)  # as peft calls it
    close(result.last_hidden_state, want)
    assert any(getattr(layer, "caches", None) for layer in result[CACHE].layers)
    assert torch.equal(disable(ours)(tokens).last_hidden_state, want)
    assert [vars(each).keys() for each in ours.modules() if "forward" in vars(each)] == []


def test_dots3_without_its_towers():
    torch.manual_seed(0)
    config = make_config("dots3_note").text_config
    stock = transformers.Dots3NoteForCausalLM(config).eval()
    close(enable(copy.deepcopy(stock))(**prompts(40)).logits, stock(**prompts(40)).logits)


def test_pools_without_their_tail():
    stock, ours = make_pair("glm5_next", index_kpool=3, index_kpool_always_select_tail=False)
    for model in (stock, ours):  # the first tokens attend to nothing, which only sdpa defines as we do
        assert model.get_decoder().config._attn_implementation == "sdpa"
    close(ours(**prompts(40)).logits, stock(**prompts(40)).logits)


@pytest.mark.parametrize(
    ("family", "changes", "formats"),
    [
        ("deepseek_v32", WIDE_ROWS, {"fp8_ds_mla"}),
        ("mistral_large4", WIDE_ROWS, {"fp8_ds_mla", "fp8_ds_mla_nope"}),
        ("glm5_next", WIDE_ROWS | {"qk_rope_head_dim": 0}, {"fp8_ds_mla_nope"}),
        ("deepseek_v4", WIDE_ROWS | {"head_dim": 512}, {"fp8_ds_v4"}),
    ],
)
def test_fp8_caches_stay_near_the_stock_logits(family, changes, formats):
    stock, ours = make_pair(family, fp8=True, **changes, index_topk=16 if family == "deepseek_v4" else 64)
    result, want = ours(**prompts(100)), stock(**prompts(100)).logits

    def formats_of(result):
        return {cache.format for layer in result[CACHE].layers for cache in getattr(layer, "caches", {}).values()}

    assert formats_of(result) == {*formats, "fp8_index"}
    assert 0 < relative_error(result.logits[:, :64], want[:, :64]) < 0.05
    assert relative_error(result.logits, want) < 0.15
    assert formats_of(enable(ours)(**prompts(3))) == {"fp32"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_config_names_the_models_shapes(family, tmp_path):
    model = shared_pair(family)[0]
    model.config.save_pretrained(tmp_path)
    found, attention = find_model(str(tmp_path)), attention_modules(model)[0]
    assert (found.heads, found.index_heads, found.index_dim) == (attention.num_heads, 24, 16)
    assert (found.sink, found.pool_size) == (hasattr(attention, "sinks"), 4 if family in POOLED else 1)
    assert found.value_dim == (attention.head_dim if family == "deepseek_v4" else attention.kv_lora_rank)
