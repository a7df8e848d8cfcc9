"""How each architecture's attention differs from GLM-5's. Sizes, windows and ratios come from the modules."""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """A string names a member of the attention module, or of its indexer where the field begins with `index_`."""

    compressed: bool = False  # V4's window and pooled rows, in place of MLA's latents
    hands_on_picks: bool = False  # a layer returns its picks, for later ones that have no indexer
    shares_latents: bool = False  # a layer may read an earlier one's cache

    query: str = "q_b_proj"
    low_rank_query: bool = True  # without it, queries come straight from the hidden states
    scaled_ranks: bool = False  # the normed low-rank query and latent are each scaled by a constant
    position_scaling: str | None = None  # scales a query by its position, in the indexer too
    rope_norm: str | None = None
    sink: str | None = None
    gate: str | None = None  # gives the output's sigmoid gate; where it is `query`, each head's gate follows its query

    index_query_norm: str | None = None
    index_interleaved: bool = True
    index_rope_offset: int | None = 0  # None for the last channels
    index_pooled: bool = False  # a key stands for a block of tokens


_HY4 = Architecture(hands_on_picks=True, sink="sinks", gate="gate_proj", index_rope_offset=None)

# By the model type of the language model, which for a multimodal one ends in `_text`.
ARCHITECTURES = {
    "axk2": Architecture(query="q_gate_proj", gate="q_gate_proj", index_interleaved=False),
    "deepseek_v32": Architecture(index_interleaved=False),
    "deepseek_v4": Architecture(compressed=True),
    "dots3_note_text": Architecture(scaled_ranks=True, rope_norm="k_rope_only_layernorm", gate="g_proj"),
    "glm5_next_text": Architecture(hands_on_picks=True, index_pooled=True),
    "glm_moe_dsa": Architecture(hands_on_picks=True),
    "hy_v4": _HY4,
    "hy_v4_vl_text": _HY4,
    "mistral_large4_text": Architecture(
        hands_on_picks=True,
        shares_latents=True,
        query="q_proj",
        low_rank_query=False,
        position_scaling="softmax_scaling",
        index_query_norm="q_input_norm",
    ),
}


def architecture_of(module: Any) -> Architecture:
    return ARCHITECTURES[module.config.model_type]


def interleaves(model_type: str) -> bool:
    """Whether an MLA model rotates interleaved pairs at all: Hy4 rotates half pairs in transformers 5.17."""
    name = model_type.removesuffix("_text")
    return hasattr(sys.modules[f"transformers.models.{name}.modeling_{name}"], "apply_rotary_pos_emb_interleave")
