"""Small models with the published widths of a cache's rows."""

import transformers

K = 32
KINDS = {
    "deepseek_v32": {"architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 64},
    # As in GLM-5.2, its second layer reuses the first one's picks.
    "glm_moe_dsa": {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
        "index_topk_pattern": "FS",
    },
}


def small_config(kind, **changes):
    sizes = {
        **{"hidden_size": 256, "intermediate_size": 128, "vocab_size": 256, "max_position_embeddings": 1024},
        **{"num_hidden_layers": 2, "first_k_dense_replace": 2, "num_attention_heads": 4, "num_key_value_heads": 4},
        **{"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
        **{"index_topk": K, "index_head_dim": 128, "moe_layer_freq": 1, "initializer_range": 0.04, "dtype": "bfloat16"},
    }
    return transformers.CONFIG_MAPPING[kind](**sizes | KINDS[kind] | changes)
