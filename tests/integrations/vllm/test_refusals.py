"""What the plugin cannot serve stops vLLM at start-up, with a message that names it."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import transformers

from sieveops.integrations._engines import NotServedError
from tests.integrations.vllm.isolated import in_new_process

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
    "VLLM_BATCH_INVARIANT": {"variables": {"VLLM_BATCH_INVARIANT": "1"}},
    "VLLM_MLA_DISABLE": {"variables": {"VLLM_MLA_DISABLE": "1"}},
}


@pytest.fixture
def path(checkpoint):
    return checkpoint("glm_moe_dsa").path


@pytest.mark.parametrize("feature", UNSERVED)
def test_a_feature(path, feature):
    with pytest.raises(NotServedError, match=f"does not serve {feature}.* Unset SIEVEOPS_VLLM"):
        in_new_process("configure", path, **UNSERVED[feature])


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
