"""The plugin stops SGLang, through SGLang's own loader, wherever it cannot serve."""

import sys

import pytest
import sglang.version
import transformers
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

from tests.integrations.sglang.models import small_config


def resolve(folder, **arguments):
    server_args = ServerArgs(model_path=str(folder), **{"device": "cpu", "attention_backend": "dsa", **arguments})
    server_args.resolve_once()
    return server_args


def start(folder, arguments):
    """What stops SGLang, with its type."""
    try:
        load_plugins()
        resolve(folder, **arguments)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


@pytest.fixture
def folder(tmp_path):
    small_config("deepseek_v32").save_pretrained(tmp_path)
    return tmp_path


def test_with_the_switch_unset_nothing_is_patched(in_a_new_process, monkeypatch):
    def load():
        load_plugins()
        plugin = [name for name in sys.modules if name.startswith("sieveops.integrations.sglang")]
        return sorted(plugin), list(HookRegistry._hooks), dsa_backend.DeepseekSparseAttnBackend.__module__

    monkeypatch.delenv("SIEVEOPS_SGLANG")
    package = "sieveops.integrations.sglang"
    assert in_a_new_process(load) == ([package, f"{package}._engine"], [], dsa_backend.__name__)


def test_an_untested_release(in_a_new_process, monkeypatch, folder):
    monkeypatch.setattr(sglang.version, "__version__", "1.0.2")
    assert in_a_new_process(start, folder, {}).startswith("SystemExit: sieveops does not serve SGLang 1.0.2")


def test_a_changed_target(in_a_new_process, monkeypatch, folder):
    monkeypatch.setattr(Indexer, "_get_topk_paged", Indexer._get_topk_ragged)
    stop = in_a_new_process(start, folder, {})
    assert stop.startswith("SystemExit") and "Indexer._get_topk_paged. Unset SIEVEOPS_SGLANG" in stop


def test_a_mistyped_switch(in_a_new_process, monkeypatch, folder):
    monkeypatch.setenv("SIEVEOPS_SGLANG", "triton")
    stop = in_a_new_process(start, folder, {})
    assert stop.startswith("SystemExit") and "SIEVEOPS_SGLANG must be 1 or 0" in stop


def test_hooks_that_sglang_fails_to_apply(in_a_new_process, monkeypatch, folder):
    monkeypatch.setattr(HookRegistry, "_apply_target", None)
    assert "did not apply the hooks on sglang.srt" in in_a_new_process(start, folder, {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"enable_hisparse": True, "enable_fp4_indexer": True}, "--enable-fp4-indexer; --enable-hisparse"),
        ({"tp_size": 2, "dcp_size": 2}, "--dcp-size 2"),
        ({"dsa_decode_backend": "trtllm"}, "--dsa-decode-backend trtllm"),
        ({"attention_backend": "torch_native"}, "--attention-backend torch_native"),
        ({"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4}, "--speculative-eagle-topk 4"),
    ],
)
def test_an_unserved_feature(in_a_new_process, folder, arguments, words):
    assert in_a_new_process(start, folder, arguments).startswith(f"NotServedError: sieveops does not serve {words}.")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (transformers.LlamaConfig(architectures=["LlamaForCausalLM"]), "the architecture LlamaForCausalLM"),
        (small_config("deepseek_v32", index_local_tokens=4), "a model with index_local_tokens"),
    ],
)
def test_an_unserved_model(in_a_new_process, tmp_path, config, words):
    config.save_pretrained(tmp_path)
    assert in_a_new_process(start, tmp_path, {}).startswith(f"NotServedError: sieveops does not serve {words}")


def test_speculative_decoding_with_the_model_s_own_drafts_starts(in_a_new_process, folder):
    assert in_a_new_process(start, folder, {"speculative_algorithm": "NEXTN"}) is None


def test_blackwell_gets_a_cache_that_the_ops_read(in_a_new_process, monkeypatch, folder):
    def chosen():
        load_plugins()
        arguments = resolved_view(resolve(folder))
        return arguments.kv_cache_dtype, arguments.dsa_prefill_backend, arguments.dsa_decode_backend

    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (10, 0))
    assert in_a_new_process(chosen) == ("fp8_e4m3", "flashmla_kv", "flashmla_kv")
    monkeypatch.delenv("SIEVEOPS_SGLANG")
    assert in_a_new_process(chosen) == ("fp8_e4m3", "trtllm", "trtllm")


def test_arguments_that_were_resolved_before_the_plugin_was_loaded(in_a_new_process, folder):
    def build():
        runner = type("Runner", (), {"server_args": resolve(folder, dsa_decode_backend="trtllm")})
        runner.is_draft_worker = False
        load_plugins()
        with pytest.raises(RuntimeError) as stop:
            dsa_backend.DeepseekSparseAttnBackend(runner)
        return str(stop.value)

    assert "--dsa-decode-backend trtllm" in in_a_new_process(build)
