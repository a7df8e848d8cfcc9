"""The published shapes of the models that sieveops serves."""

from dataclasses import dataclass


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
    window: int = 0  # a sliding window in a second cache, which comes with a sink

    @property
    def dim(self) -> int:
        return self.latent_dim + self.rope_dim


MODELS = {
    "deepseek-v3.2": Model(128, 512, 64, 64, 2048, 2048, "fp8_ds_mla"),
    "deepseek-v4-flash": Model(64, 448, 64, 64, 512, 512, "fp8_ds_v4", window=128),
    "deepseek-v4-pro": Model(128, 448, 64, 64, 1024, 1024, "fp8_ds_v4", window=128),
    "glm-5": Model(64, 512, 64, 32, 2048, 2048, "fp8_ds_mla"),
    "glm5next": Model(64, 512, 0, 32, 512, 2051, "fp8_ds_mla_nope"),
    "kimi-k3.1": Model(96, 512, 64, 32, 2048, 2048, "fp8_ds_mla"),
}
