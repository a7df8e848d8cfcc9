"""The side of a test that runs beside vLLM. Importing it loads no plugin."""

import functools
import logging
import os
import pkgutil
from collections import defaultdict
from types import SimpleNamespace

import torch
import vllm.model_executor.models.registry
import vllm.models.deepseek_v32.nvidia.mtp
import vllm.v1.worker.gpu.model_runner
import vllm.v1.worker.gpu_worker
from vllm import LLM, EngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins

import sieveops as so
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._ops.explain import explain_on
from tests.integrations.vllm.settings import IMAGE_TOKEN, SETTINGS

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# It would import all of vLLM again to look at the model's class.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()

SEEN = defaultdict(list)


def watch(target, name, describe=lambda *args, **kwargs: None):
    """Lists the calls of `module:Class.method` in `SEEN[name]`."""
    owner, _, attribute = target.rpartition("." if "." in target.partition(":")[2] else ":")
    owner = pkgutil.resolve_name(owner)
    function = getattr(owner, attribute)
    setattr(owner, attribute, lambda *a, **k: (SEEN[name].append(describe(*a, **k)), function(*a, **k))[1])


def describe_step(group, common, *_, **__):
    return common.query_start_loc_cpu.diff().tolist()


def describe_picking(op, call, backend):
    return SimpleNamespace(rows=len(call.q), max_length=call.batch.max_length, format=call.cache.format)


def watch_hopper():
    """Lists the backend that an H100 would give each call on vLLM's caches, and the formats of those."""
    for name in ("store", "pool", "indexer_topk", "sparse_attention"):
        watch(f"sieveops:{name}", "on_hopper", functools.partial(describe_on_hopper, getattr(so, name)))


def describe_on_hopper(op, *args, **kwargs):
    formats = (each.format for each in (*args, *kwargs.values()) if isinstance(each, so.PagedCache))
    return op.__name__, *formats, explain_on(KNOWN_HARDWARE["sm90"], op, args, kwargs).backend


def take_seen(worker):
    seen = defaultdict(list, SEEN, model=type(worker.get_model()).__module__)
    SEEN.clear()
    return seen


def pose_as_sm80():
    """vLLM is told that this GPU is an A100, and our Triton kernels are the PTX that an A100 would get."""
    from sieveops.backends.triton.lib.chips import CHIPS
    from sieveops.backends.triton.lib.launch import device_for
    from tests.backends.triton.test_gpu import compile_to_ptx

    platform = type(current_platform)
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 0))
    os.environ["SIEVEOPS_BACKEND"] = "triton"
    so.reload_env()
    device = device_for(torch.device("cuda", 0))
    device.chip = CHIPS["sm80"]
    device.compile = lambda launch: (SEEN["kernels"].append("sm80"), compile_to_ptx(launch, "sm80"))[1]


def request_for(tokens, image):
    has_image = image is not None and IMAGE_TOKEN in tokens
    return {"prompt_token_ids": tokens} | ({"multi_modal_data": {"image": image}} if has_image else {})


def generate(path, rounds, num_tokens, *, variables=(), sm80=False, hopper=False, image=None, **settings):
    """Runs each list of prompts to its end. Returns the completions, and what was seen in and after start-up."""
    os.environ.update(variables)
    if sm80:
        pose_as_sm80()
    logging.getLogger("vllm.sieveops").addFilter(lambda record: SEEN["log"].append(record.getMessage()) or True)
    watch("vllm.v1.worker.utils:AttentionGroup.build_metadata", "steps", describe_step)
    watch("sieveops._ops.indexer_topk:_IndexerTopk.__call__", "picking", describe_picking)
    watch("sieveops.dcp:sparse_attention", "sharded_attention")
    watch("vllm.compilation.backends:VllmBackend.__call__", "compilations")
    if current_platform.is_cuda():
        watch("torch.cuda:CUDAGraph.replay", "replays")
        watch("vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run_fullgraph", "full_replays")
        watch("sieveops.backends.cuda.disk_cache:load", "kernels", str)
        watch("sieveops.backends.triton.lib.launch:Device.compile", "kernels", lambda _, launch: str(launch.kernel))

    llm = LLM(path, **SETTINGS | settings)
    try:
        start_up = llm.collective_rpc(take_seen)[0]
        if hopper:
            watch_hopper()
        sampling = SamplingParams(max_tokens=num_tokens, temperature=0, logprobs=8, detokenize=False)
        outputs = []
        for prompts in rounds:
            outputs += llm.generate([request_for(each, image) for each in prompts], sampling, use_tqdm=False)
        serving = llm.collective_rpc(take_seen)[0]
    finally:
        llm.llm_engine.engine_core.shutdown()
    completions = [
        SimpleNamespace(
            prompt=list(output.prompt_token_ids),
            tokens=list(output.outputs[0].token_ids),
            logprobs=[{token: each.logprob for token, each in top.items()} for top in output.outputs[0].logprobs],
            cached=output.num_cached_tokens,
        )
        for output in outputs
    ]
    return SimpleNamespace(completions=completions, start_up=start_up, serving=serving)


def warm_up(path, *, variables=(), **settings):
    """Makes the calls that a GPU's start-up makes for a model with pools, and returns the indexer's."""
    from sieveops.integrations.vllm._pooled import caches, start_up

    os.environ.update(variables)
    llm = LLM(path, **SETTINGS | settings)
    watch("sieveops._ops.indexer_topk:_IndexerTopk.__call__", "picking", describe_picking)
    with torch.inference_mode():
        start_up.warm_up(caches.served_layers(llm.llm_engine.vllm_config))
    return SEEN["picking"]


def configure(path, *, variables=(), **settings):
    """What vLLM makes of these arguments, before it starts a worker."""
    os.environ.update(variables)
    if "kv_transfer_config" in settings:
        settings["kv_transfer_config"] = vllm.config.KVTransferConfig(**settings["kv_transfer_config"])
    config = EngineArgs(path, **SETTINGS | settings).create_engine_config()
    backend = config.attention_config.backend
    return SimpleNamespace(
        backend=backend and backend.name,
        cache_dtype=config.cache_config.cache_dtype,
        additional=config.additional_config,
    )


def load_plugins_in_release(version):
    vllm.version.__version__ = version
    load_general_plugins()


def start_after_changing(target, path):
    """As another plugin might."""
    watch(target, "changed")
    LLM(path, **SETTINGS)
