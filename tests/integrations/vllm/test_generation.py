"""The real engine on our ops, against Hugging Face's models."""

import pytest
import torch

from tests.integrations.vllm.checkpoints import K
from tests.integrations.vllm.generation import DRAW, MTP, NGRAM, NUM_TOKENS, ROUNDS, check_run, two_ranks
from tests.integrations.vllm.isolated import in_new_process
from tests.integrations.vllm.settings import CUDA_CLASS, GENERIC_CLASS, ON_GPU, SETTINGS, UNQUANTISED

V32, GLM = "deepseek_v32", "glm_moe_dsa"


@pytest.fixture
def run(checkpoint):
    """Runs an engine, with graphs on a GPU, and checks all that holds in every run."""

    def run_and_check(model_type, model_class, **settings):
        model = checkpoint(model_type)
        if model_class is not (CUDA_CLASS if ON_GPU else GENERIC_CLASS):
            settings["model_class_overrides"] = model_class
        result = in_new_process("generate", model.path, ROUNDS, NUM_TOKENS, **settings)
        assert model_class["DeepseekV32ForCausalLM"].startswith(result.serving["model"])
        check_run(model, result, settings.get("dtype") == "float32", settings.get("speculative_config"))
        return result

    return run_and_check


def test_v32_unquantised(run):
    picking = run(V32, CUDA_CLASS, **UNQUANTISED).serving["picking"]
    # Far below the 2048 that the block tables hold.
    assert picking[0].max_length == 256 and max(call.max_length for call in picking) == 768


def test_glm_unquantised_under_torch_compile(run):
    compiled = SETTINGS["compilation_config"] | {"mode": 3, "backend": "inductor" if ON_GPU else "eager"}
    settings = {"enforce_eager": False, "compilation_config": compiled, **UNQUANTISED}
    variables = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0", "TORCHDYNAMO_DISABLE": "0"}
    result = run(GLM, GENERIC_CLASS, variables=variables, **settings)
    assert result.start_up["compilations"] or result.serving["compilations"]


def test_v32_unquantised_with_mtp(run):
    run(V32, GENERIC_CLASS, speculative_config=MTP, **UNQUANTISED)


@pytest.mark.gpu  # on a CPU, the test of decode context parallelism does this
def test_glm_unquantised_with_mtp(run):
    run(GLM, CUDA_CLASS, speculative_config=MTP, **UNQUANTISED)


@pytest.mark.parametrize(
    ("model_type", "cache", "speculation"),
    [(V32, "fp8", None), (GLM, "auto", MTP if ON_GPU else NGRAM)],
    ids=["v32-fp8", "glm-bf16"],
)
@pytest.mark.parametrize("chip", ["own", pytest.param("sm80", marks=pytest.mark.sm90)])
def test_bf16_model(run, chip, model_type, cache, speculation):
    result = run(model_type, CUDA_CLASS, kv_cache_dtype=cache, speculative_config=speculation, sm80=chip == "sm80")
    assert {call.format for call in result.serving["picking"]} == {"fp8_index"}
    if chip == "sm80":
        assert set(result.start_up["kernels"]) == {"sm80"}
    if chip == "sm80" or not ON_GPU or torch.cuda.get_device_capability() == (9, 0):
        backend = "triton" if chip == "sm80" else "cuda_sm90" if ON_GPU else "torch"
        assert f": transform, store, indexer_topk, sparse_attention on {backend} (" in result.start_up["log"][0]


@pytest.mark.gpu
def test_nothing_is_compiled_after_start_up_at_the_published_k(checkpoint):
    prompts = [DRAW(k=length) for length in (*range(1, 2000, 47), 5000, 12000, 40000)]
    settings = {
        "hf_overrides": {"index_topk": 2048, "max_position_embeddings": 1 << 17},
        "max_model_len": 1 << 17,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 8192,
        "kv_cache_dtype": "fp8",
        "kv_cache_memory_bytes": 1 << 30,
        "speculative_config": MTP,
    }
    result = in_new_process("generate", checkpoint(GLM).path, [prompts], NUM_TOKENS, **settings)
    print(*result.start_up["log"])
    assert result.start_up["kernels"] and result.serving["kernels"] == []
    assert all(value <= 0 for each in result.completions for top in each.logprobs for value in top.values())


@two_ranks
def test_tensor_parallelism(run):
    """With the residual stream divided by token, and long prefills' rows divided among the ranks' indexers."""
    attention = UNQUANTISED["attention_config"] | {"sparse_mla_shard_q_min_tokens": 1}
    settings = UNQUANTISED | {"attention_config": attention, "variables": {"VLLM_RESIDUAL_SP_MIN_TOKENS": "64"}}
    result = run(GLM, CUDA_CLASS, tensor_parallel_size=2, **settings)
    assert {call.rows for call in result.serving["picking"] if call.max_length > 4 * K} >= {128}


@two_ranks
@pytest.mark.parametrize(
    ("model_type", "model_class", "more"),
    [(GLM, CUDA_CLASS, {"speculative_config": MTP}), (V32, GENERIC_CLASS, {"cp_kv_cache_interleave_size": 16})],
    ids=["glm-mtp", "v32-interleaved"],
)
def test_decode_context_parallelism(run, model_type, model_class, more):
    result = run(model_type, model_class, tensor_parallel_size=2, decode_context_parallel_size=2, **UNQUANTISED, **more)
    assert result.serving["sharded_attention"]


@two_ranks
def test_pipeline_parallelism(run):
    """The second stage begins with a layer that reuses the first one's picks."""
    run(GLM, CUDA_CLASS, pipeline_parallel_size=2, variables={"VLLM_PP_LAYER_PARTITION": "1,2"}, **UNQUANTISED)
