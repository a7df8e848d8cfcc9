"""FlashMLA's attention fused with the projections' layouts. SGLang imports it beside the sparse calls."""

from sieveops.compat._shared import refusing

__all__ = ["decode", "permute_q_b_proj", "permute_wv_proj", "prefill"]

_WHAT = "attention fused with norms, rotations and casts"

prefill = refusing("fused_norm_rope_attn_rope_cast.prefill", _WHAT)
decode = refusing("fused_norm_rope_attn_rope_cast.decode", _WHAT)
permute_q_b_proj = refusing("fused_norm_rope_attn_rope_cast.permute_q_b_proj", _WHAT)
permute_wv_proj = refusing("fused_norm_rope_attn_rope_cast.permute_wv_proj", _WHAT)
