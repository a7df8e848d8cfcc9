"""Kernels that have passed only in the simulator. None is chosen until the user asks for them."""

from os import environ

_VARIABLE = "SIEVEOPS_CUDA_EXPERIMENTAL"


def is_enabled() -> bool:
    return environ.get(_VARIABLE, "").strip() == "1"


def objections(kernel: str) -> list[str]:
    """`kernel` names it in a sentence, as in "the kernel for fp4_index"."""
    return [] if is_enabled() else [f"{kernel} has not yet run on a GPU; {_VARIABLE}=1 allows it"]
