"""PyTorch in place of the compiled code that DeepSeek V4, V4.1 and GLM5Next need outside attention.

vLLM loads it as a plugin, and `STAND_INS_FOR` names the model. Graphs can capture what vLLM puts in them.
"""

import functools
import itertools
import os
import sys
from importlib import import_module, reload
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.functional import linear, rms_norm

from tests.integrations.vllm.settings import IMAGE_TOKEN

IMAGE_PROCESSORS = {
    "glm4v": ["image_processing", "video_processing"],
    "qwen2_vl": ["image_processing"],
}


@functools.cache
def install():
    for_fp8_weights()
    if model_type := os.environ.get("STAND_INS_FOR"):
        {"deepseek_v4": for_v4, "deepseek_v41": for_v41, "glm5_next": for_glm5next}[model_type]()
        # On Hopper it would import CuTe DSL for a router in fp32.
        import_module("vllm.model_executor.layers.fused_moe.router.gate_linear").current_platform = mock.Mock(
            wraps=import_module("vllm.platforms").current_platform, is_cuda=lambda: False
        )
        if not torch.cuda.is_available():
            # Zeroing new blocks is slow in Triton's interpreter, and no op may depend on what they hold.
            import_module("vllm.v1.worker.utils").KVBlockZeroer.zero_block_ids = lambda *_, **__: None


def replace(module, **names):
    for name, value in names.items():
        assert hasattr(import_module(module), name), name
        setattr(import_module(module), name, value)


def for_fp8_weights():
    """They stay in fp8, as they do for vLLM's kernels, but no input is rounded."""
    from vllm.model_executor.kernels.linear.mxfp8.emulation import EmulationMxfp8LinearKernel
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def multiply(layer, x, bias):
        scales = layer.weight_scale_inv.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
        return linear(x, (layer.weight.float() * scales[: len(layer.weight)]).to(x.dtype), bias)

    kernel = mock.Mock(apply_weights=multiply, input_quant_key=lambda: None)
    replace("vllm.model_executor.layers.quantization.fp8", init_fp8_linear_kernel=lambda **_: kernel)
    Fp8Config.get_supported_act_dtypes = lambda _: [torch.bfloat16, torch.float32]
    replace(
        "vllm.model_executor.layers.quantization.modelopt",
        init_mxfp8_linear_kernel=lambda weight_shape, **_: EmulationMxfp8LinearKernel(mock.Mock()),
    )


def for_v4():
    for_deepseek("deepseek_v4")
    replace(
        "vllm.models.deepseek_v4.nvidia.model",
        mhc_pre_tilelang=mix_in,
        mhc_pre_broadcast_tilelang=widen_and_mix_in,
        mhc_fused_post_pre_tilelang=mix_out_and_in,
        mhc_fused_post_pre_tilelang_reuse_residual=mix_out_and_in,
    )
    for module in ("model", "mtp"):
        replace(
            f"vllm.models.deepseek_v4.nvidia.{module}", mhc_post_tilelang=mix_out, hc_head_fused_kernel_tilelang=head
        )
    replace("vllm.models.deepseek_v4.nvidia.mtp", _FUSED_MTP_INPUT_RMSNORM_KERNEL=normalise_for_draft)


def normalise_for_draft(embedded, positions, streams, embedded_weight, streams_weight, eps, _):
    """vLLM's kernel is slow in Triton's interpreter."""
    embedded, width = embedded * (positions > 0)[:, None], embedded.shape[1:]
    return rms_norm(embedded, width, embedded_weight, eps), rms_norm(streams, width, streams_weight, eps)


def for_v41():
    for_deepseek("deepseek_v41")
    replace(
        "vllm.models.deepseek_v41.nvidia.model",
        hc_expand=widen,
        mhc_pre_delayed_tilelang=mix_in_late,
        mhc_shifted_post_pre=mix_out_and_in_late,
        mhc_post_tilelang=mix_out,
        hc_collapse_triton=collapse,
        # These would import CuTe DSL on a GPU.
        **dict.fromkeys(("use_ampere_mhc", "supports_ampere_mhc_overlap"), lambda *_: False),
        **dict.fromkeys(("is_ampere", "is_hopper"), lambda: False),
    )
    replace("vllm.models.deepseek_v41.common.mm_preprocess", IMAGE_SENTINEL_BASE_ID=IMAGE_TOKEN)
    engram = import_module("vllm.models.deepseek_v41.common.engram").Engram
    # Its rows are bf16 even in an fp32 model.
    engram.embed = lambda self, ids, embed=engram.embed: embed(self, ids).to(self.wkv.params_dtype)
    if not torch.cuda.is_available():
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=1)
        torch.accelerator.current_device_index = lambda: 0


def for_deepseek(model_type):
    replace("vllm.models.deepseek_v4.nvidia.model", FusedMoEFactory=SharedExpertAlone)
    if not torch.cuda.is_available():
        as_on_gpus = import_module("vllm.models.deepseek_v41").DeepseekV4FP8Config
        replace("vllm.models.deepseek_v4", DeepseekV4FP8Config=as_on_gpus)
        replace(f"vllm.models.{model_type}.nvidia.flashmla", compute_fp8_einsum_recipe=lambda *_: (None, None))
        projection = import_module("vllm.models.deepseek_v4.compressor").DeepseekV4CompressorKVScoreLinear
        projection.forward = lambda self, x: linear(x.float(), self.weight.float())


def for_glm5next():
    for model, kinds in IMAGE_PROCESSORS.items():  # they need torchvision, and it is given no image
        sys.modules.update({f"transformers.models.{model}.{kind}_{model}": mock.MagicMock() for kind in kinds})
    replace(
        "vllm.models.glm5next.common.model",
        MHCPreOp=lambda: by_position(mix_in),
        MHCPostOp=lambda: mix_out,
        MHCFusedPostPreOp=lambda: by_position(mix_out_and_in),
    )
    replace("vllm.models.glm5next.common.kda", chunk_kda_with_fused_gate=prefill_linear_attention)
    if not torch.cuda.is_available():
        interpret_linear_attention()


def interpret_linear_attention():
    """Decode steps run vLLM's Triton kernels, in place of its compiled ones for CPUs."""
    convolutions = import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    with mock.patch.object(convolutions.current_platform, "is_cpu", lambda: False):
        replace("vllm.models.glm5next.common.kda", causal_conv1d_update=reload(convolutions).causal_conv1d_update)
    kernels = import_module("vllm.models.glm5next.nvidia.ops.third_party.kda.fused_recurrent")
    kernels.exp = lambda x: kernels.tl.exp(x)  # the interpreter cannot call what was imported by name


def prefill_linear_attention(q, k, v, raw_g, beta, A_log, g_bias, initial_state, cu_seqlens, lower_bound, **others):
    """One token at a time, in fp32. vLLM's own kernel does the decode steps."""
    q, k = (each[0].float() * (each[0].float().square().sum(-1, True) + 1e-6).rsqrt() for each in (q, k))
    decays = (lower_bound * (A_log[0, 0].exp() * (raw_g[0] + g_bias.view(k.shape[1:]))).sigmoid()).exp()
    out, states, marks = torch.empty_like(v), initial_state.float().clone(), others["checkpoint_offsets"]
    for request, (first, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state, mark = states[request], 0 if marks is None else int(marks[request])
        for row in range(first, end):
            state *= decays[row, :, None]
            change = beta[0, row, :, None] * (v[0, row] - (state * k[row, :, None]).sum(-1))
            state += change[..., None] * k[row, :, None]
            out[0, row] = (state * q[row, :, None]).sum(-1) * k.shape[-1] ** -0.5
            if row + 1 - first == mark:
                others["checkpoint_state"][request] = state
    return out, states


class SharedExpertAlone(torch.nn.Module):
    """In these checkpoints the routed experts add nothing."""

    def __init__(self, shared_experts, **_):
        super().__init__()
        self.expert = shared_experts.forward
        shared_experts.down_proj.reduce_results = True

    def forward(self, hidden_states, **_):
        return self.expert(hidden_states)


# The hyper-connections. `mixing` is the weights and constants of one, in the order of vLLM's own reference.


def widen(x, streams):
    return x[:, None].repeat(1, streams, 1)


def collapse(residual, shares):
    return (shares[..., None] * residual).sum(1).to(residual.dtype)


def mix_in_late(residual, *mixing, pre_mix=None, x=None, norm_weight, norm_eps, **_):
    from vllm.model_executor.kernels.mhc.torch import mhc_pre_delayed_torch

    post, comb, x, shares = mhc_pre_delayed_torch(residual, *mixing, pre_mix=pre_mix, x=x)
    return post, comb, rms_norm(x, x.shape[1:], norm_weight, norm_eps), shares


def mix_in(residual, *mixing, norm_weight, norm_eps, **_):
    post, comb, x, shares = mix_in_late(residual, *mixing, norm_weight=norm_weight, norm_eps=norm_eps)
    return post, comb, rms_norm(collapse(residual, shares), x.shape[1:], norm_weight, norm_eps)


def mix_out(*streams):
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch

    return mhc_post_torch(*streams)


def widen_and_mix_in(x, weight, *mixing, **norm):
    residual = widen(x, weight.shape[1] // x.shape[1])
    return residual, *mix_in(residual, weight, *mixing, **norm)


def mix_out_and_in(x, residual, post, comb, *mixing, **norm):
    residual = mix_out(x, residual, post, comb)
    return residual, *mix_in(residual, *mixing, **norm)


def mix_out_and_in_late(x, residual, post, comb, *mixing, **others):
    residual = mix_out(x, residual, post, comb)
    return residual, *mix_in_late(residual, *mixing, **others), None


def head(residual, weight, scale, base, norm_eps, eps):
    flat = residual.flatten(1).float()
    return collapse(
        residual, (linear(rms_norm(flat, flat.shape[1:], eps=norm_eps), weight) * scale + base).sigmoid() + eps
    )


def by_position(function):
    """GLM5Next names every argument, in the same order."""

    def call(*, norm_weight, norm_eps, n_splits=1, tile_n=1, **others):
        return function(*others.values(), norm_weight=norm_weight, norm_eps=norm_eps)

    return call
