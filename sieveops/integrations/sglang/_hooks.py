"""All that the plugin replaces in SGLang or relies on. Everything is replaced through SGLang's own hooks."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sieveops.compat import deep_gemm
from sieveops.integrations._engines import Patch
from sieveops.integrations.sglang import _indexer
from sieveops.integrations.sglang._engine import SGLANG

_BACKEND = "sglang.srt.layers.attention.dsa_backend"
_DSA = "sglang.srt.layers.attention.dsa"
_BACKEND_CLASS = f"{_BACKEND}:DeepseekSparseAttnBackend"

_FUNCTIONS: dict[Patch, Callable[..., Any]] = {
    Patch(f"{_DSA}.dsa_indexer:Indexer._get_topk_paged", "4bb9ae062dcb"): _indexer.pick,
    Patch(f"{_DSA}.dsa_indexer:Indexer._get_topk_ragged", "49d2d6a7f1b4"): _indexer.pick,
    Patch(f"{_DSA}.dsa_indexer_metadata:DSAIndexerMetadata.topk_transform", "75c753b2082a"): _indexer.pick_all,
    Patch(f"{_DSA}.utils:resolve_num_sms", "bfd83c0f3620"): deep_gemm.get_num_sms,
    Patch(f"{_DSA}.utils:resolve_paged_mqa_logits_metadata_fn", "bf996fe9f897"): lambda: _indexer.no_schedule,
}
_RELIED_ON = (
    Patch(_BACKEND_CLASS, "1601917a0432"),
    Patch(f"{_BACKEND}:DSAMetadata", "f1ab7b05ca15"),
    Patch(f"{_DSA}.dsa_indexer:Indexer", "8989c49a7b2c"),
    Patch("sglang.srt.mem_cache.memory_pool:DSATokenToKVPool", "c3ccf46495d0"),
    Patch("sglang.srt.mem_cache.index_key_cache:IndexKeyCache", "4a97342e7b21"),
)


def install() -> None:
    SGLANG.apply([*_FUNCTIONS, *_RELIED_ON])  # which only checks them, before anything is built on them
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from sieveops.integrations.sglang import _arguments
    from sieveops.integrations.sglang._backend import SieveopsBackend

    hooks = {patch.target: hook for patch, hook in _FUNCTIONS.items()} | {_BACKEND_CLASS: SieveopsBackend}
    stock = {target: pkgutil.resolve_name(target) for target in hooks}
    for target, hook in hooks.items():
        HookRegistry.register(target.replace(":", "."), hook, HookType.REPLACE)

    @register_resolution_hook("handle_model_specific_adjustments")
    def before_model_defaults(server_args: Any, previous: Callable[[Any], None]) -> None:
        # SGLang applies hooks after every plugin has run, and only logs those that fail.
        if missed := [target for target in hooks if pkgutil.resolve_name(target) is stock[target]]:
            raise SGLANG.refusal(f"this SGLang, which did not apply the hooks on {', '.join(missed)}")
        _arguments.refuse_unserved(server_args)
        _arguments.choose_cache_layout(server_args)
        previous(server_args)

    @register_resolution_hook("handle_other_validations")
    def after_defaults(server_args: Any, previous: Callable[[Any], None]) -> None:
        _arguments.refuse_unserved(server_args)
        previous(server_args)
