"""Fine-tuning under DistributedDataParallel and FSDP, on two gloo ranks over loopback."""

import copy
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from sieveops.integrations.transformers import enable, indexer_loss
from tests.integrations.transformers.small_models import (
    FAMILIES,
    checkpointed,
    gradients,
    labelled,
    make_config,
    prompts,
    same_gradients,
    trainable_pair,
)

pytestmark = pytest.mark.slow
RANKS = 2
# By step and rank. Three tokens finish no pool, so that rank has nothing to pick from.
LENGTHS = [[(37, 22), (3,)], [(3, 2), (20,)]]


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:

        def run(function, *arguments):
            for result in [rank.submit(function, *arguments) for rank in (first, second)]:
                result.result()

        run(join, tmp_path_factory.mktemp("ranks") / "store", first.submit(os.getpid).result())
        yield run


def join(store, first):
    rank = int(os.getpid() != first)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)


def check_steps(model, loss_of=lambda model, inputs: model(**inputs).loss, **options):
    """DDP leaves the mean of the gradients that each rank's batch gives alone."""
    alone, wrapped = copy.deepcopy(model), DistributedDataParallel(model, **options)
    for step in LENGTHS:
        batches = [labelled(prompts(*lengths)) for lengths in step]
        alone.zero_grad(), model.zero_grad()
        for batch in batches:
            (loss_of(alone, batch) / RANKS).backward()
        loss_of(wrapped, batches[dist.get_rank()]).backward()
        same_gradients(gradients(model), gradients(alone))


def text_model(family, **options):
    """Without the weights that text gives no gradient in the stock model either, other than the indexers'."""
    stock, model = trainable_pair(family)
    used = gradients(stock, labelled(prompts(37)))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in used or ("indexer" in name and bool(options)))
    return enable(model, **options)


def with_indexers(family):
    check_steps(checkpointed(text_model(family, indexer_loss=1)))


def sharded(family, checkpoints, by_projection=False):
    model = text_model(family, indexer_loss=1)
    alone, mesh = copy.deepcopy(model), init_device_mesh("cpu", (RANKS,))
    for module in reversed(list(model.modules())):
        is_layer = isinstance(module, transformers.GradientCheckpointingLayer)
        if is_layer or module is model or (by_projection and isinstance(module, torch.nn.Linear)):
            fully_shard(module, mesh=mesh)
    if checkpoints:
        checkpointed(model)
    for step in LENGTHS:
        batches = [labelled(prompts(*lengths)) for lengths in step]
        alone.zero_grad(), model.zero_grad()
        for batch in batches:
            (alone(**batch).loss / RANKS).backward()
        model(**batches[dist.get_rank()]).loss.backward()
        same_gradients({name: each.full_tensor() for name, each in gradients(model).items()}, gradients(alone))


def without_indexers():
    check_steps(text_model("deepseek_v4"))
    check_steps(trainable_pair()[1], find_unused_parameters=True)


def with_adapters():
    import peft

    torch.manual_seed(0)
    adapters = peft.LoraConfig(target_modules=["kv_b_proj", "wq_b"], init_lora_weights=False, task_type="CAUSAL_LM")
    check_steps(enable(peft.get_peft_model(trainable_pair()[0], adapters), indexer_loss=1))


def with_a_loss_of_ones_own():
    def loss_of(model, inputs):
        return model(inputs["input_ids"], inputs["attention_mask"]).logits.square().mean() + indexer_loss(model)

    check_steps(text_model("deepseek_v32", indexer_loss=1), loss_of)


def with_trainer(folder):
    (whole, ours), inputs = (enable(each, indexer_loss=1) for each in trainable_pair()), labelled(prompts(16, 16))
    want = gradients(whole, inputs)
    step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "lr_scheduler_type": "constant"}
    options = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, use_cpu=True, ddp_backend="gloo", report_to="none", **step
    )
    trainer = transformers.Trainer(
        ours, options, train_dataset=[{k: v[row] for k, v in inputs.items()} for row in (0, 1)]
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    same_gradients({name: whole.get_parameter(name) - ours.get_parameter(name) for name in want}, want)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_and_its_indexers_with_checkpointing(on_both_ranks, family):
    make_config(family)  # which skips one that this release lacks
    on_both_ranks(with_indexers, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_fsdp(on_both_ranks, family, checkpoints):
    make_config(family)
    on_both_ranks(sharded, family, checkpoints)


def test_fsdp_of_each_projection(on_both_ranks):
    on_both_ranks(sharded, "deepseek_v32", False, True)


def test_indexers_that_are_frozen_or_found_unused(on_both_ranks):
    on_both_ranks(without_indexers)


def test_peft_adapters(on_both_ranks):
    pytest.importorskip("peft")
    on_both_ranks(with_adapters)


def test_the_indexers_loss_added_outside_the_model(on_both_ranks):
    on_both_ranks(with_a_loss_of_ones_own)


def test_trainer(on_both_ranks, tmp_path):
    pytest.importorskip("accelerate")
    on_both_ranks(with_trainer, str(tmp_path))
