"""An enabled model gets the stock model's gradients, from a forward pass that is serving's."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sieveops as so
from sieveops.integrations.transformers import _step, enable
from tests.integrations.transformers.small_models import (
    CACHE,
    FAMILIES,
    IS_OLDEST,
    POOLED,
    WIDE_ROWS,
    attention_modules,
    checkpointed,
    gradients,
    labelled,
    make_pair,
    make_stock,
    prompts,
    quick_for,
    relative_error,
    same_gradients,
    shared_pair,
    trainable_pair,
)

pytestmark = pytest.mark.usefixtures("grad")


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", 25)


def padded(family):
    """On the left, on the right and in the middle, where the stock model can take it."""
    inputs = prompts(37, 37 if IS_OLDEST and family in POOLED else 22)
    inputs["attention_mask"][0, -3:] = 0
    if not (IS_OLDEST and family in POOLED):
        inputs["attention_mask"][0, 9:11] = 0
    return labelled(inputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_gets_the_stock_gradient_with_and_without_checkpointing(family):
    stock, ours = trainable_pair(family)
    want = gradients(stock, padded(family))
    assert sum(".self_attn." in name for name in want) >= 15 and not any("indexer" in name for name in want)
    same_gradients(gradients(ours, padded(family)), want)
    same_gradients(gradients(checkpointed(ours), padded(family)), want)


@pytest.mark.parametrize("family", quick_for("glm_moe_dsa", among=set(FAMILIES) - {"mistral_large4"}))
def test_reentrant_checkpointing(family):
    stock, ours = trainable_pair(family)
    same_gradients(gradients(checkpointed(ours, use_reentrant=True), padded(family)), gradients(stock, padded(family)))


def test_layers_read_their_own_source_of_latents_when_they_run_again():
    layers = {"no_rope_layers": [1] * 4, "kv_source_layers": [0, 0, 2, 2]}
    stock, ours = (model.train() for model in make_pair("mistral_large4", **layers))
    inputs = labelled(prompts(20))
    same_gradients(gradients(checkpointed(ours), inputs), gradients(stock, inputs))
    with pytest.raises(ValueError, match=r"share latents.*use_reentrant=False"):
        checkpointed(ours, use_reentrant=True)(**inputs)


def test_checkpointing_from_outside_leaves_the_cache_right():
    stock, ours = trainable_pair("deepseek_v4")
    for attention in attention_modules(ours):
        attention.forward = lambda *args, run=attention.forward, **named: checkpoint(
            run, *args, use_reentrant=False, **named
        )
    tokens = prompts(24)["input_ids"]
    inputs = {"input_ids": tokens[:, :22], "labels": tokens[:, :22]}
    result = ours(**inputs, use_cache=True)
    result.loss.backward()
    same_gradients(gradients(ours), gradients(stock, inputs))
    with torch.no_grad():
        assert (
            relative_error(ours(tokens[:, 22:], **{CACHE: result[CACHE]}).logits, stock(tokens).logits[:, 22:]) < 1e-4
        )


@pytest.mark.parametrize("family", quick_for("glm_moe_dsa"))
def test_peft_adapters_get_the_stock_gradients(family):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(4)
        targets = r".*(?<!visual)\.layers\.\d\.self_attn\.(compressor\.)?(?!o_a_)\w*proj\w*"
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False))

    stock, ours = map(adapted, trainable_pair(family))
    want = gradients(stock, padded(family))
    assert any(("compressor" if family == "deepseek_v4" else "kv_b_proj") in name for name in want)
    same_gradients(gradients(checkpointed(ours), padded(family)), want)


def test_dropout_inside_the_expansion_is_refused_from_the_first_step():
    peft = pytest.importorskip("peft")
    ours = peft.get_peft_model(trainable_pair()[1], peft.LoraConfig(target_modules=["kv_b_proj"], lora_dropout=0.1))
    with pytest.raises(ValueError, match="layer 0's kv_b_proj has dropout"):
        ours.train()(**prompts(9))
    ours.eval()(**labelled(prompts(9))).loss.backward()


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")  # for the identity matrix
def test_backward_hooks_on_modules_that_we_fold_into_an_op():
    ours, called = trainable_pair()[1], []
    for name in ("kv_a_layernorm", "kv_b_proj"):
        module = attention_modules(ours)[1].get_submodule(name)
        module.register_full_backward_pre_hook(lambda *_, name=name: called.append(name))
    gradients(ours, labelled(prompts(9)))
    assert called == ["kv_b_proj", "kv_a_layernorm"]


def served_and_trained(model, inputs, monkeypatch):
    """The logits and every indexer's picks, without autograd and with it."""
    picks, topk = [], so.indexer_topk
    monkeypatch.setattr(so, "indexer_topk", lambda *args: picks.append(topk(*args)) or picks[-1])
    with torch.no_grad():
        served = [model.eval()(**inputs).logits, *picks]
    picks.clear()
    return served, [model.train()(**inputs).logits, *picks]


@pytest.mark.parametrize("family", quick_for("dots3_note", "deepseek_v4", "glm5_next"))
def test_training_picks_the_keys_that_serving_picks(family, monkeypatch):
    ours = enable(trainable_pair(family)[1].bfloat16(), indexer_loss=1)
    served, trained = served_and_trained(ours, prompts(24, 17), monkeypatch)
    assert len(served) > 1 and trained[0].requires_grad
    torch.testing.assert_close(trained, served, rtol=0, atol=0)


@pytest.mark.parametrize("family", quick_for("deepseek_v32", among=("deepseek_v32", "deepseek_v4")))
def test_gradients_pass_straight_through_fp8_caches(family, monkeypatch):
    widths = WIDE_ROWS | {"index_topk": 32} | ({"head_dim": 512} if family == "deepseek_v4" else {})  # picks all
    (stock, ours), inputs = make_pair(family, fp8=True, **widths), labelled(prompts(18))
    torch.testing.assert_close(*served_and_trained(ours, inputs, monkeypatch), rtol=0, atol=0)
    got, want = gradients(ours, inputs), gradients(stock.train(), inputs)
    assert got.keys() == want.keys()
    assert all(0 < relative_error(got[name], want[name]) < 0.15 for name in want if "proj" in name and "attn" in name)


@pytest.mark.parametrize("family", quick_for("hy_v4"))
def test_autocast(family):
    (stock, ours), inputs = trainable_pair(family), labelled(prompts(12))
    want = gradients(stock, inputs)

    def error(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        model.zero_grad()
        loss.backward()
        return relative_error(
            *(torch.cat([each[name].flatten() for name in want]) for each in (gradients(model), want))
        )

    assert error(enable(ours, indexer_loss=1)) < 2 * error(stock)


class Largest(TorchDispatchMode):
    """The most elements in any tensor that is made outside our ops, whose own scratch is bounded."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("family", quick_for("glm_moe_dsa"))
def test_no_tensor_spans_rows_by_picks_by_width_or_rows_by_keys_by_heads(family, monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", 2048)
    sparse_only = {"layer_types": ["full_attention"] * 3} if family == "glm5_next" else {}
    ours, rows = enable(make_stock(family, index_topk=64, index_n_heads=4, **sparse_only).train(), indexer_loss=1), 256
    with Largest() as largest:
        gradients(ours, labelled(prompts(rows)))
    assert rows * 64 <= largest.elements < min(rows * 64 * 16, rows * rows * 3)


def test_a_pass_that_is_never_trained_on_is_freed():
    ours, steps = checkpointed(enable(trainable_pair("mistral_large4")[1], indexer_loss=1)), []
    attention_modules(ours)[0].register_forward_pre_hook(
        lambda _, __, named: steps.append(weakref.ref(named["attention_mask"])), with_kwargs=True
    )
    for _ in range(2):
        ours(**prompts(9))
    gc.collect(0)
    assert steps[0]() is None


def test_a_pass_that_continues_a_cache_runs_and_its_backward_raises():
    ours, tokens = trainable_pair()[1], prompts(9)["input_ids"]
    first = ours(tokens[:, :6])
    second = ours(tokens[:, 6:], **{CACHE: first[CACHE]})
    first.logits.sum().backward()
    with pytest.raises(RuntimeError, match="continues a cache cannot be trained"):
        second.logits.sum().backward()


def test_attention_dropout_and_second_derivatives_are_refused():
    ours = copy.deepcopy(shared_pair("deepseek_v32")[1])
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(ours(**prompts(9)).logits.sum(), ours.model.embed_tokens.weight, create_graph=True)
    ours.config.attention_dropout = 0.1
    with pytest.raises(ValueError, match="attention dropout"):
        ours.train()(**prompts(9))
