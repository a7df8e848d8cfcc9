"""`enable(model, indexer_loss=...)` trains the indexers to foretell what their layers attend to."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from sieveops.integrations.transformers import _step, disable, enable, indexer_loss
from tests.integrations.transformers.small_models import (
    FAMILIES,
    attention_modules,
    checkpointed,
    close,
    gradients,
    labelled,
    make_pair,
    make_stock,
    prompts,
    quick_for,
    same_gradients,
    trainable_pair,
)

pytestmark = pytest.mark.usefixtures("grad")
TOKENS = 36


class TopkInput(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ == "topk":
            self.scores, self.picks = args[0], result.indices
        return result


def stock_indexer_loss(stock, inputs):
    """From the stock indexers' dense scores and eager attention's dense weights, for one unpadded request."""
    losses, latest = [], {}

    def score_again(indexer, args, named, _):
        def detached(value):
            if isinstance(value, tuple):
                return tuple(map(detached, value))
            return value.detach() if isinstance(value, torch.Tensor) else value

        with TopkInput() as found:
            forward = inspect.unwrap(type(indexer).forward)  # past its `no_grad`
            forward(indexer, *map(detached, args), **{name: detached(value) for name, value in named.items()})
        span = getattr(indexer, "compress_rate", getattr(indexer, "index_kpool", 1))
        is_seen = found.picks[0] < (torch.arange(TOKENS)[:, None] + 1) // span
        latest.update(scores=found.scores[0], picks=found.picks[0], is_seen=is_seen, span=span)

    def compare(attention, _, result):
        has_own = any(name.endswith("indexer") for name, _ in attention.named_modules())
        if not (has_own or len(result) == 3):
            return
        scores, picks, is_seen, span = latest.values()
        mass = result[1][0].detach().sum(0)
        mass = mass[:, TOKENS:] if hasattr(attention, "compressor") else mass.unflatten(1, (-1, span)).sum(2)
        loss = 0
        for row in range(TOKENS):
            columns = picks[row, is_seen[row]]
            wanted = mass[row, columns] / mass[row, columns].sum()
            loss += torch.nn.functional.kl_div(scores[row, columns].log_softmax(0), wanted, reduction="sum")
        losses.append(loss / TOKENS)

    for attention in attention_modules(stock):
        attention.config._attn_implementation = "eager"
        attention.register_forward_hook(compare)
        for name, module in attention.named_modules():
            if name.endswith("indexer"):
                module.register_forward_hook(score_again, with_kwargs=True)
    return stock(**inputs, use_cache=False).loss, torch.stack(losses).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradients_are_those_of_the_dense_formula(family, monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", 25)
    (stock, ours), inputs = trainable_pair(family), labelled(prompts(TOKENS))
    own, want = stock_indexer_loss(stock, inputs)
    (own + 0.5 * want).backward()
    got = checkpointed(enable(ours, indexer_loss=0.5))(**inputs).loss
    close((got, indexer_loss(ours)), (own + 0.5 * want, want))
    got.backward()
    assert {name for name, _ in ours.named_parameters() if "indexer" in name} < gradients(ours).keys()
    same_gradients(gradients(ours), gradients(stock))


@pytest.mark.parametrize("family", quick_for("deepseek_v4"))
def test_padding_takes_no_part(family):
    ours, inputs = enable(trainable_pair(family)[1], indexer_loss=1), prompts(20, 13)
    for name, weight in ours.named_parameters():
        weight.requires_grad_("indexer" in name)

    def summed(**inputs):
        ours(**inputs)
        return indexer_loss(ours) * inputs["input_ids"].count_nonzero()

    (summed(input_ids=inputs["input_ids"][:1]) + summed(input_ids=inputs["input_ids"][1:, 7:])).backward()
    want = gradients(ours)
    ours.zero_grad()
    summed(**inputs, position_ids=(inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)).backward()
    same_gradients(gradients(ours), want)


def test_the_parts_of_a_batch_add_up_as_trainer_adds_them():
    ours, inputs = enable(trainable_pair()[1], indexer_loss=1), labelled(prompts(16, 16))
    parts = [{name: value[part, None] for name, value in inputs.items()} for part in range(2)]
    close(sum(ours(**part, num_items_in_batch=torch.tensor(30)).loss for part in parts), ours(**inputs).loss)


@pytest.mark.slow
def test_trainer_takes_the_whole_batchs_step_with_accumulation_and_checkpointing(tmp_path):
    pytest.importorskip("accelerate")
    (whole, ours), inputs = (enable(model, indexer_loss=1) for model in trainable_pair()), labelled(prompts(16, 16))
    want = gradients(whole, inputs)
    step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "lr_scheduler_type": "constant"}
    parts = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    options = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", **step, **parts)
    rows = [{name: value[row] for name, value in inputs.items()} for row in range(2)]
    transformers.Trainer(ours, options, train_dataset=rows).train()
    same_gradients({name: whole.get_parameter(name) - ours.get_parameter(name) for name in want}, want)


def test_peft_trains_the_indexers_that_it_adapts():
    peft = pytest.importorskip("peft")

    def adapted(*targets):
        config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM")
        return enable(peft.get_peft_model(trainable_pair()[0], config), indexer_loss=1)

    found = gradients(adapted("o_proj", "wq_b", "wk"), labelled(prompts(16)))
    assert len(found) == 18 and all(each.any() for each in found.values())
    with pytest.raises(ValueError, match="no indexer has a weight that requires a gradient"):
        adapted("o_proj")(**prompts(9))


def test_the_loss_is_copied_changed_and_taken_out():
    (stock, ours), inputs = make_pair(), labelled(prompts(16))
    own, with_indexers = stock(**inputs).loss, enable(enable(ours, indexer_loss=3), indexer_loss=1)(**inputs).loss
    close(with_indexers, own + indexer_loss(ours))
    twin = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    with torch.no_grad():
        close(ours(**inputs).loss, own)
    with pytest.raises(ValueError, match="must have autograd on"):
        indexer_loss(ours)
    close(twin(**inputs).loss, with_indexers)
    close(enable(twin)(**inputs).loss, own)
    with pytest.raises(ValueError, match="frozen"):
        indexer_loss(twin)
    assert vars(disable(ours)).keys() == vars(stock).keys()


def test_what_cannot_train_an_indexer_gets_a_clear_error():
    ours = trainable_pair()[1]
    with pytest.raises(ValueError, match="at least 0"):
        enable(ours, indexer_loss=-1)
    with pytest.raises(ValueError, match=r"the indexer cannot.*use_reentrant=False"):
        checkpointed(enable(ours, indexer_loss=1), use_reentrant=True)(**prompts(9))
    with pytest.raises(ValueError, match="no layer of this model has an indexer"):
        enable(make_stock("deepseek_v4", layer_types=["sliding_attention"] * 3), indexer_loss=1)
