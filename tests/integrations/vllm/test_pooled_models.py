"""The real engine on DeepSeek V4, V4.1 and GLM5Next, against transformers' and NeMo AutoModel's models."""

import functools
import itertools
from unittest import mock

import pytest
import torch

from tests.integrations.vllm import generation
from tests.integrations.vllm.generation import DRAW, MTP, NGRAM, NUM_TOKENS, check_run, errors, two_ranks
from tests.integrations.vllm.isolated import in_new_process
from tests.integrations.vllm.pooled_checkpoints import K
from tests.integrations.vllm.settings import UNQUANTISED, settings_for

V4, V41, GLM5NEXT = "deepseek_v4", "deepseek_v41", "glm5_next"
# Chunks end inside pools. The third request decodes across position 256, where a page and pools of every size end.
ROUNDS = [[*generation.ROUNDS[0][:2], DRAW(k=253)], generation.ROUNDS[1]]
slow = pytest.mark.slow


@pytest.fixture
def generate(checkpoint):
    def call(model_type, rounds=ROUNDS, **settings):
        path = checkpoint(model_type).path
        return in_new_process("generate", path, rounds, NUM_TOKENS, **settings_for(model_type, **settings))

    return call


@pytest.fixture
def run_unquantised(checkpoint, generate):
    def run_and_check(model_type, **settings):
        result = generate(model_type, **UNQUANTISED | settings)
        reference = {"quantised": False} if model_type == V41 else {}
        check_run(checkpoint(model_type), result, True, settings.get("speculative_config"), **reference)
        return result

    return run_and_check


@pytest.mark.parametrize(
    ("model_type", "speculation"),
    [
        pytest.param(V4, None, marks=slow, id="v4"),
        pytest.param(V4, MTP, id="v4-mtp"),
        pytest.param(V41, None, id="v41"),
        pytest.param(V41, NGRAM, marks=slow, id="v41-ngram"),
        pytest.param(GLM5NEXT, None, id="glm5next"),
        pytest.param(GLM5NEXT, MTP, marks=slow, id="glm5next-mtp"),
    ],
)
def test_unquantised(run_unquantised, model_type, speculation):
    run_unquantised(model_type, speculative_config=speculation)


def test_v41_in_its_own_formats(checkpoint, generate):
    """In fp32, so that NeMo's model rounds nearly every cached value the same way."""
    model, result = checkpoint(V41), generate(V41, dtype="float32", kv_cache_dtype="fp8", hopper=True)
    check_run(model, result, False)
    assert {each[:-1] for each in result.serving["on_hopper"]} >= {
        ("indexer_topk", "fp4_index"),
        ("sparse_attention", "fp8_ds_v41", "fp4_ds_v41"),
    }
    error, *controls = (
        errors(model, result.completions[2], **changes).mean()
        for changes in ({}, {"quantised": False}, {"candidates": False})
    )
    print(f"mean {error:.1e}; unquantised {controls[0]:.1e}; without candidates {controls[1]:.1e}")
    assert min(controls) > 3 * error


@slow
def test_glm5nexts_fp8_index_keys(checkpoint, generate):
    """Each pick counts for much in this model, so here the reference rounds its keys and queries too."""
    model, result = checkpoint(GLM5NEXT), generate(GLM5NEXT, dtype="float32")
    with mock.patch("torch.matmul", score_in_fp8):
        rounded = torch.cat([errors(model, each) for each in result.completions[1:]])
    plain = torch.cat([errors(model, each) for each in result.completions[1:]])
    print(f"mean {rounded.mean():.1e}; unrounded {plain.mean():.1e}")
    assert rounded.mean() < plain.mean() / 10


def score_in_fp8(left, right, matmul=torch.matmul):
    """Only the indexer multiplies over 128 channels."""

    def rounded(rows):
        rows = rows @ functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5] * 7)
        scales = (rows.abs().amax(-1, True) / 448).log2().ceil().exp2()
        return (rows / scales).to(torch.float8_e4m3fn).float() * scales

    return matmul(rounded(left), rounded(right.mT).mT) if left.shape[-1] == 128 else matmul(left, right)


@slow
@pytest.mark.parametrize(
    ("model_type", "cache", "index", "attended"),
    [
        (V4, "auto", "auto", ("fp8_ds_v4", "fp8_ds_v4")),
        (V4, "bfloat16", "fp8", ("bf16", "bf16")),
        (V41, "fp8_ds_mla", "fp8", ("fp8_ds_v4", "fp8_ds_v4")),
        (GLM5NEXT, "fp8", "auto", ("fp8_ds_mla_nope",)),
        (GLM5NEXT, "auto", "auto", ("bf16",)),
    ],
    ids=["v4", "v4-bf16", "v41-in-v4s-formats", "glm5next-fp8", "glm5next"],
)
def test_bf16_model_on_hoppers_kernels(checkpoint, generate, model_type, cache, index, attended):
    """On any machine, `explain` tells whether they would take the pages as vLLM lays them out."""
    result = generate(model_type, kv_cache_dtype=cache, attention_config={"indexer_kv_dtype": index}, hopper=True)
    check_run(checkpoint(model_type), result, False, **({"quantised": False} if model_type == V41 else {}))
    calls = set(result.serving["on_hopper"])
    assert calls >= {("indexer_topk", "fp8_index", "cuda_sm90"), ("sparse_attention", *attended, "cuda_sm90")}
    assert {backend for *_, backend in calls} == {"cuda_sm90"}


@slow
@pytest.mark.parametrize(("model_type", "index"), [(V41, "auto"), (V4, "mxfp4")])
def test_bf16_model_with_fp4_index_keys(checkpoint, generate, model_type, index):
    result = generate(model_type, attention_config={"indexer_kv_dtype": index}, hopper=True)
    check_run(checkpoint(model_type), result, False)
    assert {call.format for call in result.serving["picking"]} == {"fp4_index"}
    assert {call for call in result.serving["on_hopper"] if call[-1] != "cuda_sm90"} == set()


@slow
@pytest.mark.parametrize(("model_type", "ratios"), [(V4, {4}), (V41, {2, 1}), (GLM5NEXT, {4})])
def test_the_warm_up_rehearses_every_size_of_step(checkpoint, model_type, ratios):
    settings = settings_for(model_type, max_model_len=512, max_num_batched_tokens=4, max_num_seqs=2)
    calls = in_new_process("warm_up", checkpoint(model_type).path, **settings)
    sizes = itertools.product((1, 2, 3, 4), (256, 512), ratios)
    assert {(call.rows, call.max_length) for call in calls} == {
        (rows, length // ratio) for rows, length, ratio in sizes
    }


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", [V4, V41, GLM5NEXT])
def test_nothing_is_compiled_after_start_up_in_long_contexts(generate, model_type):
    prompts = [DRAW(k=length) for length in (*range(1, 2000, 97), 5000, 12000)]
    settings = {"max_model_len": 1 << 14, "max_num_seqs": 32, "max_num_batched_tokens": 4096}
    result = generate(model_type, [prompts], kv_cache_dtype="fp8", kv_cache_memory_bytes=2 << 30, **settings)
    assert result.start_up["kernels"] and result.serving["kernels"] == []
    values = torch.tensor([list(top.values()) for each in result.completions for top in each.logprobs])
    assert (values <= 0).all()


@slow
@two_ranks
@pytest.mark.parametrize("model_type", [V4, V41, GLM5NEXT])
def test_tensor_parallelism(run_unquantised, model_type):
    """Long prefills' rows are divided among the ranks' indexers."""
    attention = UNQUANTISED["attention_config"] | {"sparse_mla_shard_q_min_tokens": 1}
    result = run_unquantised(model_type, tensor_parallel_size=2, attention_config=attention)
    assert 64 < max(call.rows for call in result.serving["picking"] if call.max_length > 4 * K) <= 128  # of 256


@slow
@two_ranks
def test_pipeline_parallelism(run_unquantised):
    run_unquantised(V4, pipeline_parallel_size=2)
