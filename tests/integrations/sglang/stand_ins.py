"""PyTorch in place of the compiled kernels that SGLang runs around ours. None of it calls sieveops."""

import torch
from sglang.kernels.ops.quantization import act_quant_triton
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.mem_cache import memory_pool

E4M3 = torch.float8_e4m3fn


def hadamard(x):
    matrix = torch.ones(1, 1, device=x.device)
    while len(matrix) < x.shape[-1]:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (x.float() @ matrix * x.shape[-1] ** -0.5).to(x.dtype)


def quantize(x, block_size=128, scale_fmt=None):
    groups = x.float().unflatten(-1, (-1, block_size))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    if scale_fmt is not None:
        scales = scales.log2().ceil().exp2()
    return (groups / scales[..., None]).flatten(-2).to(E4M3), scales


def quantize_latent(latent, rope, scale_ue8m0=False):
    values, scales = quantize(latent)
    return torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], -1), rope.contiguous().view(torch.uint8)


def store_index_keys(pool, layer_id, loc, index_k, index_k_scale):
    pages = pool.get_index_k_with_scale_buffer(layer_id)
    pages[:, : 64 * 128].unflatten(1, (64, 128))[loc // 64, loc % 64] = index_k.view(torch.uint8)
    pages[:, 64 * 128 :].view(torch.float32)[loc // 64, loc % 64] = index_k_scale.flatten()


def expand_lengths(new_rows, seq_lens, *_):
    ends = zip(new_rows.tolist(), seq_lens.tolist(), strict=True)
    return torch.cat([torch.arange(end - count + 1, end + 1, dtype=torch.int32) for count, end in ends])


def install():
    """On a GPU, SGLang's own Triton kernels quantise, store and fill in the metadata."""
    dsa_indexer.rotate_activation = hadamard
    dsa_indexer.can_use_dsa_fused_store = lambda *_: False
    if torch.cuda.is_available():
        from sglang.kernels.ops.kvcache import set_mla_kv_buffer

        set_mla_kv_buffer.can_use_set_mla_kv_buffer = lambda *_: False
        return
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    # The indexer refuses a CPU. Its path for XPUs is the one for CUDA, less the fused kernels.
    dsa_indexer._is_xpu, dsa_indexer.Indexer.forward_native = True, dsa_indexer.Indexer.forward_cuda
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:8])  # which has only DeepSeek's YaRN
    act_quant_triton.act_quant = quantize
    memory_pool.quantize_k_cache_separate = quantize_latent
    memory_pool.DSATokenToKVPool.set_index_k_scale_buffer = store_index_keys
    dsa_backend.seqlens_expand_triton = expand_lengths
