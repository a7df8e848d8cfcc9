"""The fastest formats on each chip."""

from dataclasses import dataclass

import torch

from sieveops._data.elements import E4M3
from sieveops._dispatch.hardware import probe


@dataclass(frozen=True)
class PreferredFormats:
    kv: str
    index: str
    query_dtype: torch.dtype


_DEFAULT = PreferredFormats("fp8_ds_mla", "fp8_index", E4M3)
_WITHOUT_FP8 = PreferredFormats("bf16_split", "int8_index_split", torch.int8)
BY_CHIP = {
    "a2": _WITHOUT_FP8,
    "a3": _WITHOUT_FP8,
    "a5": PreferredFormats("bf16_split", "fp8_index_split", E4M3),
    "npu": _WITHOUT_FP8,
}


def preferred_on(chip: str) -> PreferredFormats:
    return BY_CHIP.get(chip, _DEFAULT)


def preferred_formats(device: torch.device | str) -> PreferredFormats:
    """The fastest choices on a device: the `kv` and `index` cache formats, and the `query_dtype` to quantise to."""
    try:
        chip = probe(torch.device(device)).name
    except (AssertionError, RuntimeError) as error:  # a CPU build of PyTorch asserts
        raise ValueError(f"device must be a device of this machine, got {device!r}: {error}") from error
    return preferred_on(chip)
