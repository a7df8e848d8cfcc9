"""The caller's own cache object, dynamic or static."""

import copy
import pickle

import pytest
import torch
import transformers

from tests.integrations.transformers.small_models import CACHE, IS_OLDEST, close, prompts, shared_pair

TOKENS = prompts(80)["input_ids"]


@pytest.fixture(params=["dynamic", "static"])
def new_cache(request):
    def make(model):
        if request.param == "dynamic":
            return transformers.DynamicCache()
        if IS_OLDEST and model.config.model_type == "deepseek_v4":
            pytest.skip("this release has no static cache for V4")
        return transformers.StaticCache(model.config, max_cache_len=80)

    return make


def logits(model, tokens, cache):
    return model(tokens, **{CACHE: cache}).logits


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_it_fills_and_can_be_copied_cropped_and_reset(family, new_cache):
    stock, ours = shared_pair(family)
    want, cache = stock(TOKENS).logits, new_cache(ours)
    with torch.inference_mode():
        logits(ours, TOKENS[:, :38], cache)
    cache.activate_past_recording()
    close(logits(ours, TOKENS[:, 38:50], cache), want[:, 38:50])
    close(logits(ours, TOKENS[:, 50:55], cache), want[:, 50:55])
    twin = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    cache.crop(-15)
    close(logits(ours, TOKENS[:, 40:], cache), want[:, 40:])
    twin.batch_repeat_interleave(2)
    close(logits(ours, TOKENS[:, 55:].repeat(2, 1), twin), want[:, 55:].repeat(2, 1, 1))
    assert cache.get_seq_length() == twin.get_seq_length() == 80
    cache.reset()
    close(logits(ours, TOKENS[:, 7:], cache), stock(TOKENS[:, 7:]).logits)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_a_failed_pass_leaves_it_as_it_was(family, new_cache):
    stock, ours = shared_pair(family)
    cache = new_cache(ours)
    logits(ours, TOKENS[:, :50], cache)
    with ours.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        logits(ours, TOKENS[:, :20], cache)
    close(logits(ours, TOKENS[:, 50:], cache), stock(TOKENS).logits[:, 50:])


@pytest.mark.parametrize("family", ["dots3_note", "deepseek_v4"])
def test_a_window_is_all_that_is_kept_and_a_crop_beyond_it_changes_nothing(family, new_cache):
    stock, ours = shared_pair(family)
    cache = new_cache(ours)
    logits(ours, TOKENS[:, :50], cache)
    assert cache.layers[1].recent["window"].rows.shape[1] == 8
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-3)
    close(logits(ours, TOKENS[:, 50:], cache), stock(TOKENS).logits[:, 50:])


def test_padding_never_enters_a_pool():
    stock, ours = shared_pair("deepseek_v4")
    inputs = prompts(60, 37)
    close(ours(**inputs).logits[1, -37:], stock(inputs["input_ids"][1:, -37:]).logits[0])


def test_a_static_cache_keeps_its_memory_and_says_when_it_is_full():
    ours = shared_pair("deepseek_v32")[1]
    cache = transformers.StaticCache(ours.config, max_cache_len=70)

    def addresses():
        tensors = [(each.mask, each.get_seq_length(), *each.caches["latent"].planes) for each in cache.layers]
        return [tensor.data_ptr() for layer in tensors for tensor in layer]

    logits(ours, TOKENS[:, :5], cache)
    before = addresses()
    logits(ours, TOKENS[:, 5:70], cache)
    with pytest.raises(ValueError, match="max_cache_len"):
        logits(ours, TOKENS[:, :1], cache)
    cache.reorder_cache(torch.tensor([0]))
    cache.reset()
    assert addresses() == before


def test_a_layer_that_the_first_release_pickled_goes_on():
    stock, ours = shared_pair("deepseek_v32")
    cache = ours(TOKENS[:, :50])[CACHE]
    for layer in cache.layers:
        layer.__dict__ = {name: vars(layer)[name] for name in ("keys", "values", "is_initialized", "caches", "mask")}
    close(logits(ours, TOKENS[:, 50:], pickle.loads(pickle.dumps(cache))), stock(TOKENS).logits[:, 50:])
