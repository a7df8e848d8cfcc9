"""What the vendor's ops accept on each Ascend chip, and which of their defects it has."""

from dataclasses import dataclass, replace

LATENT = 512
ROPE = 64
INDEX_DIM = 128
PAGE_SIZES = range(16, 1025, 16)
LATEST_CANN = (9, 1)


@dataclass(frozen=True)
class Chip:
    """Head counts ascend; a call is padded with zero heads to the next one.

    Attributes:
        masks_padding: whether attention leaves out the -1 that ends a row of indices. A chip that does not is right
            only when a row has as many valid indices as its length allows.
        has_sinks: whether attention takes sinks, given a torch_npu and a CANN that have them.
        takes_fp32_weights: whether the 16-bit indexer does, or needs them in the query's type.
        exact_ranking: whether the indexer ranks fp32 scores, or rounds them to bf16.
        has_merge: whether every chip with this SoC number has `npu_attention_update`.
    """

    name: str
    attention_heads: tuple[int, ...]
    quantized_attention_heads: tuple[int, ...]
    quantized_kv_formats: tuple[str, ...]
    indexer_heads: tuple[int, ...]
    quantized_indexer_heads: tuple[int, ...]
    index_formats: tuple[str, ...]
    masks_padding: bool
    has_sinks: bool
    takes_fp32_weights: bool
    exact_ranking: bool
    has_merge: bool

    def under(self, cann: tuple[int, ...]) -> "Chip":
        """The chip as a release of CANN limits it. The fields are those of `LATEST_CANN`."""
        if self.name == "a5" or cann >= (9, 1):
            return self
        if cann >= (9, 0):
            return replace(self, quantized_indexer_heads=(64,))
        return replace(self, indexer_heads=(64,), quantized_indexer_heads=(64,), takes_fp32_weights=False)


_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)

A2 = Chip(
    name="a2",
    attention_heads=_POWERS_OF_TWO,
    quantized_attention_heads=_POWERS_OF_TWO,
    quantized_kv_formats=("int8_ascend_mla",),
    indexer_heads=tuple(range(1, 65)),
    quantized_indexer_heads=tuple(range(1, 65)),
    index_formats=("bf16", "fp16", "int8_index_split"),
    masks_padding=True,
    has_sinks=False,
    takes_fp32_weights=True,
    exact_ranking=True,
    has_merge=True,
)
A3 = replace(A2, name="a3")
A5 = Chip(
    name="a5",
    attention_heads=tuple(range(1, 129)),
    quantized_attention_heads=(1, 2, 4, 8, 16, 32, 48, 64, 128),
    quantized_kv_formats=("int8_ascend_mla", "fp8_ascend_mla"),
    indexer_heads=(8, 16, 24, 32, 64),
    quantized_indexer_heads=(8, 16, 24, 32, 64),
    index_formats=("bf16", "fp16", "int8_index_split", "fp8_index_split"),
    masks_padding=False,
    has_sinks=True,
    takes_fp32_weights=False,
    exact_ranking=False,
    has_merge=False,  # the 950DT has it and the 950PR does not
)
CHIPS = (A2, A3, A5)
