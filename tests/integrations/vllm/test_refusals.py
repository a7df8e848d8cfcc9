"""What the plugin cannot serve stops vLLM at start-up, with a message that names it."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import transformers

from sieveops.integrations._engines import NotServedError
from tests.integrations.vllm.isolated import in_new_process
from tests.integrations.vllm.settings import settings_for

ROPE_WITH_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
UNSERVED = {
    "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "indexer_kv_dtype mxfp4": {"attention_config": {"indexer_kv_dtype": "mxfp4"}},
    "the attention backend FLASHMLA_SPARSE": {"attention_backend": "FLASHMLA_SPARSE"},
    "speculative decoding by suffix": {"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}},
    "prefill context parallelism": {"prefill_context_parallel_size": 2, "distributed_executor_backend": "mp"},
    "HiSparse": {"attention_config": {"hisparse_config": {}}},
    "KV connectors": {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
    "KV offloading": {"kv_offloading_size": 1},
    "LoRA": {"enable_lora": True},
    "attention_bias": {"hf_overrides": {"attention_bias": True}},
    "non-causal attention": {"hf_overrides": {"is_causal": False}},
    "positions with several axes": {"hf_overrides": {"rope_parameters": ROPE_WITH_AXES}},
    "VLLM_BATCH_INVARIANT": {"variables": {"VLLM_BATCH_INVARIANT": "1"}},
    "VLLM_MLA_DISABLE": {"variables": {"VLLM_MLA_DISABLE": "1"}},
}
UNSERVED_WITH_POOLS = {
    "--kv-cache-dtype nvfp4_ds_mla with DeepSeek V4": ("deepseek_v4", {"kv_cache_dtype": "nvfp4_ds_mla"}),
    "--kv-cache-dtype-skip-layers": ("deepseek_v4", {"kv_cache_dtype_skip_layers": ["0"]}),
    "a --block-size that is no multiple of 256": ("deepseek_v4", {"block_size": 64}),
    "--disable-hybrid-kv-cache-manager": ("deepseek_v4", {"disable_hybrid_kv_cache_manager": True}),
    "decode context parallelism": ("deepseek_v4", {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}),
    "torch.compile of the whole model": ("deepseek_v4", {"compilation_config": {"mode": 1}}),
    "the attention backend FLASHMLA_SPARSE_DSV4": ("deepseek_v4", {"attention_backend": "FLASHMLA_SPARSE_DSV4"}),
    "the architecture DeepseekV4ForConditionalGeneration": ("deepseek_v4", {"hf_overrides": {"vision_n_layers": 1}}),
    "pipeline parallelism with DeepSeek V4.1": ("deepseek_v41", {"pipeline_parallel_size": 2}),
    "the decode_backend": ("deepseek_v41", {"additional_config": {"decode_backend": "latency_specialized"}}),
    "indexer_kv_dtype mxfp4 with GLM5Next": ("glm5_next", {"attention_config": {"indexer_kv_dtype": "mxfp4"}}),
    "images and videos": ("glm5_next", {"language_model_only": False}),
    "layers that share picks": ("glm5_next", {"hf_overrides": {"text_config": {"indexer_types": ["shared"] * 3}}}),
}


@pytest.fixture
def path(checkpoint):
    return checkpoint("glm_moe_dsa").path


@pytest.mark.parametrize("feature", UNSERVED)
def test_a_feature(path, feature):
    with pytest.raises(NotServedError, match=f"does not serve {feature}.* Unset SIEVEOPS_VLLM"):
        in_new_process("configure", path, **UNSERVED[feature])


@pytest.mark.slow
@pytest.mark.parametrize("feature", UNSERVED_WITH_POOLS)
def test_a_feature_of_a_model_with_pools(checkpoint, feature):
    model_type, settings = UNSERVED_WITH_POOLS[feature]
    with pytest.raises(NotServedError, match=f"does not serve {feature}.* Unset SIEVEOPS_VLLM"):
        in_new_process("configure", checkpoint(model_type).path, **settings_for(model_type, **settings))


def test_a_model_class_with_other_attention_layers(checkpoint):
    own = {"DeepseekV4ForCausalLM": "vllm.models.deepseek_v4.cpu.model:DeepseekV4ForCausalLM"}
    with pytest.raises(NotServedError, match="an attention layer of its own, DeepseekV4CPUAttention"):
        in_new_process("generate", checkpoint("deepseek_v4").path, [], 1, model_class_overrides=own)


@pytest.mark.slow
def test_an_output_projection_that_is_quantised_on_loading(checkpoint):
    settings = settings_for("deepseek_v4", quantization="fp8_per_tensor")
    with pytest.raises(NotServedError, match="the output projection wo_a under"):
        in_new_process("generate", checkpoint("deepseek_v4").path, [], 1, **settings)


def test_glm5nexts_own_decode_kernels_are_turned_off(checkpoint):
    config = in_new_process("configure", checkpoint("glm5_next").path, **settings_for("glm5_next"))
    assert config.additional == {"decode_backend": "stock"}


def test_another_architecture(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(NotServedError, match="the architecture LlamaForCausalLM"):
        in_new_process("configure", str(tmp_path))


def test_an_untested_release():
    with pytest.raises(NotServedError, match=r"vLLM 0\.36\.1: it is tested with 0\.36\.0"):
        in_new_process("load_plugins_in_release", "0.36.1")


@pytest.mark.parametrize(
    "target",
    [
        "vllm.config.compilation:CompilationConfig.set_splitting_ops_for_v1",
        "vllm.model_executor.models.deepseek_v2:DeepseekV32IndexerCache.get_attn_backend",
    ],
)
def test_a_changed_target(path, target):
    with pytest.raises(NotServedError, match=f"differs from the tested release in {target}"):
        in_new_process("start_after_changing", target, path)


def test_the_switch_alone_chooses_the_backend_and_the_cache_format(path):
    on, off = (
        in_new_process("configure", path, kv_cache_dtype="fp8", variables={"SIEVEOPS_VLLM": value}) for value in "10"
    )
    assert (on.backend, on.cache_dtype) == ("CUSTOM", "fp8_ds_mla")
    assert (off.backend, off.cache_dtype) == (None, "fp8")


def test_without_the_switch_nothing_heavy_is_imported(monkeypatch):
    monkeypatch.delenv("SIEVEOPS_VLLM")
    (entry,) = entry_points(group="vllm.general_plugins", name="sieveops")
    loading = f"pkgutil.resolve_name({entry.value!r})()"
    program = f"import sys, pkgutil, torch; before = set(sys.modules); {loading}; print(*sys.modules.keys() - before)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "sieveops" in modules and not {"vllm", "triton", "transformers", "cuda"} & set(modules)
