"""The published shapes of the models that sieveops serves."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Model:
    heads: int
    latent_dim: int
    rope_dim: int
    index_heads: int
    k: int
    attended: int  # width of a row of attention indices
    kv_format: str  # the quantised format that engines use on CUDA
    index_dim: int = 128
    window: int = 0  # a sliding window in a second cache
    sink: bool = False
    pool_size: int = 1  # tokens that one index key stands for
    keep_first: int = 0
    keep_last: int = 0
    top_blocks: int = 0  # one layer keeps so many blocks, and later ones pick within them
    index_pairs: str = "first"  # that turn: adjacent among the "first" or "last" channels, or the first's "halves"

    @property
    def dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        """V4's values are its whole rows, and MLA's leave the rope out."""
        return self.dim if self.window else self.latent_dim


_V4: dict[str, Any] = {"window": 128, "sink": True, "pool_size": 4, "index_pairs": "last"}

# Each of these has its own conformance cases and pins.
MODELS = {
    "deepseek-v3.2": Model(128, 512, 64, 64, 2048, 2048, "fp8_ds_mla", index_pairs="halves"),
    "deepseek-v4-flash": Model(64, 448, 64, 64, 512, 512, "fp8_ds_v4", **_V4),
    "deepseek-v4-pro": Model(128, 448, 64, 64, 1024, 1024, "fp8_ds_v4", **_V4),
    "glm-5": Model(64, 512, 64, 32, 2048, 2048, "fp8_ds_mla"),
    "glm5next": Model(64, 512, 0, 32, 512, 2051, "fp8_ds_mla_nope", pool_size=4),
    "kimi-k3.1": Model(96, 512, 64, 32, 2048, 2048, "fp8_ds_mla"),
}

# Every name that `--model` knows.
PUBLISHED = {
    **MODELS,
    **dict.fromkeys(("a.x-k2", "axk2"), Model(32, 128, 32, 16, 2048, 2048, "bf16", index_pairs="halves")),
    "deepseek-v4.1": replace(MODELS["deepseek-v4-flash"], index_heads=32, pool_size=2, top_blocks=2048),
    "dots3-note": replace(MODELS["deepseek-v3.2"], index_pairs="first"),
    **dict.fromkeys(("glm-5.1", "glm-5.2", "glm-5.3", "mistral-large-4"), MODELS["glm-5"]),
    "glm-5.3-flash": MODELS["glm5next"],
    "hy4": replace(MODELS["glm-5"], sink=True, index_pairs="last"),
    "hy4-preview": replace(MODELS["glm-5"], heads=32, index_heads=16, sink=True, index_pairs="last"),
    "longcat-2": replace(MODELS["glm-5"], keep_first=16, keep_last=1024),
}
