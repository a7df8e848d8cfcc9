import copy
import inspect
import pickle

import pytest
import torch
import transformers

import sieveops as so
from sieveops.backends.ascend.routes import Route
from sieveops.integrations.transformers import _attention, _enable, disable, enable
from tests.backends.ascend.simulator import on_cpu
from tests.integrations.transformers.small_models import (
    CACHE,
    FAMILIES,
    WIDE_ROWS,
    attention_modules,
    close,
    make_pair,
    prompts,
    relative_error,
    shared_pair,
)


@pytest.fixture
def ours():
    return shared_pair("deepseek_v32")[1]


def test_disable_may_be_repeated_and_gives_the_stock_model(ours):
    model, stock = disable(disable(copy.deepcopy(ours))), shared_pair("deepseek_v32")[0]
    assert torch.equal(model(**prompts(20)).logits, stock(**prompts(20)).logits)
    assert "create_masks_for_generate" not in vars(model)


def test_a_model_keeps_its_signature_and_can_be_pickled():
    stock, ours = make_pair()
    assert inspect.signature(ours.model.forward) == inspect.signature(stock.model.forward)
    twin = pickle.loads(pickle.dumps(ours))
    assert torch.equal(twin(**prompts(20)).logits, ours(**prompts(20)).logits)
    assert torch.equal(disable(twin)(**prompts(20)).logits, stock(**prompts(20)).logits)


def test_a_model_as_the_first_release_pickled_it():
    stock = shared_pair("deepseek_v32")[0]
    model, want = copy.deepcopy(stock), stock(**prompts(20)).logits
    model.model.register_forward_pre_hook(_enable._begin_step, with_kwargs=True)
    model.model.register_forward_hook(_enable._end_step, with_kwargs=True)
    model.model._sieveops_fp8 = False
    for attention in attention_modules(model):
        attention.forward = _enable.partial(_attention.attend, attention)
    for change in (enable, disable, enable):
        close(change(model)(**prompts(20)).logits, want)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(family):
    with torch.autocast("cpu", torch.bfloat16):
        stock, ours = (model(**prompts(12)).logits for model in shared_pair(family))
    assert relative_error(ours, stock) < 0.05


@pytest.mark.parametrize(
    ("family", "promises"),
    [("glm_moe_dsa", [True] * 3), ("dots3_note", [True, False, False]), ("glm5_next", [False] * 2)],
)
def test_attention_is_promised_plain_picks_where_it_gets_them(family, promises, monkeypatch):
    given, attend = [], so.sparse_attention
    monkeypatch.setattr(so, "sparse_attention", lambda *args, **named: given.append(named) or attend(*args, **named))
    shared_pair(family)[1](**prompts(20, 9))
    assert [named["plain_topk"] for named in given] == promises


def test_ascend_a5_reads_the_cache_in_place(monkeypatch):
    ours, routes, attend = make_pair(**WIDE_ROWS)[1].bfloat16(), [], so.sparse_attention

    def explained(*args, **named):
        routes.extend(so.explain(attend, *args, **named).candidates[0].reasons)
        return attend(*args, **named)

    want = ours(**prompts(12, 7)).logits
    monkeypatch.setattr(so, "sparse_attention", explained)
    with on_cpu.simulate("a5"):
        assert relative_error(ours(**prompts(12, 7)).logits[:, -7:], want[:, -7:]) < 0.02
    assert routes == [Route.PROMISED.value] * 3


def test_norms_and_rotations_run_inside_the_stores(ours, monkeypatch):
    given, store = [], so.store
    monkeypatch.setattr(so, "store", lambda *args, **named: given.append(named) or store(*args, **named))
    ours(**prompts(20))
    steps = [(named["norm"].center, named["rotary"].interleaved) for named in given]
    assert steps == [(True, False), (False, True)] * 3


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model(**prompts(9), **{CACHE: transformers.Cache(layers=[])}), "StaticCache; got Cache"),
        (lambda model: model(prompts(4)["input_ids"], torch.ones(1, 3)), "cached and new tokens"),
        (lambda model: model(**prompts(9), output_attentions=True), "output_attentions"),
        (lambda model: model(prompts(4)["input_ids"], torch.ones(1, 1, 4, 4)), "padding mask"),
        (lambda model: model(prompts(4)["input_ids"], None, torch.tensor([[0, 1, 0, 1]]), use_cache=False), "packed"),
        (lambda model: model(**prompts(4), cu_seq_lens_q=torch.tensor([0, 2, 4])), "packed"),
        (lambda model: model(**prompts(4, 4), **{CACHE: model(**prompts(4))[CACHE]}), "holds 1 requests"),
        (
            lambda model: model(**prompts(4), **{CACHE: shared_pair("deepseek_v32")[0](**prompts(4))[CACHE]}),
            "filled without",
        ),
        (
            lambda model: shared_pair("deepseek_v32")[0](
                prompts(4)["input_ids"], **{CACHE: model(**prompts(4))[CACHE]}
            ),
            "only such",
        ),
        (
            lambda model: model(
                prompts(1)["input_ids"], torch.tensor([[0, 1, 1]]), **{CACHE: model(**prompts(2))[CACHE]}
            ),
            "must not change",
        ),
        (lambda model: enable(model, fp8=True), "kv_lora_rank 512"),
    ],
)
def test_what_cannot_be_served_gets_a_clear_error(ours, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(ours)


def test_another_model_is_refused():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with pytest.raises(TypeError, match=r"deepseek_v32, deepseek_v4, .*; got GPT2Model of type gpt2"):
        enable(transformers.GPT2Model(config))
