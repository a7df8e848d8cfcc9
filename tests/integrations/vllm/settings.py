"""vLLM's arguments in every test: a small engine that uses no compiled op outside attention."""

import torch

ON_GPU = torch.cuda.is_available()
IMAGE_TOKEN = 256  # the first that no prompt's text has
NATIVE = ["rms_norm", "fused_add_rms_norm"]
SETTINGS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 48 << 20,
    "gpu_memory_utilization": 0.02,
    "enforce_eager": not ON_GPU,
    "compilation_config": {"custom_ops": ["none"], "cudagraph_capture_sizes": [1, 2, 3, 4, 6, 12, 32, 256]},
    "kernel_config": {"enable_jit_warmup": False, "ir_op_priority": {op: ["native"] for op in NATIVE}},
}
UNQUANTISED = {"dtype": "float32", "attention_config": {"indexer_kv_dtype": "fp32"}}
CUDA_CLASS = {
    "DeepseekV32ForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP",
}
GENERIC_CLASS = {
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
}
# On a CPU, vLLM would choose classes with other attention layers.
V4_CLASS = {
    "DeepseekV4ForCausalLM": "vllm.models.deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
    "DeepseekV4ForConditionalGeneration": "vllm.models.deepseek_v4.common.vl_model:DeepseekV4ForConditionalGeneration",
    "DeepSeekV4MTPModel": "vllm.models.deepseek_v4.nvidia.mtp:DeepSeekV4MTP",
}


def settings_for(model_type, variables=(), **settings):
    """For DeepSeek V4, V4.1 and GLM5Next."""
    own = {"model_class_overrides": V4_CLASS} if model_type == "deepseek_v4" else {"language_model_only": True}
    variables = {"STAND_INS_FOR": model_type, **dict(variables)}
    return {"variables": variables, "kv_cache_memory_bytes": 192 << 20, **own, **settings}
