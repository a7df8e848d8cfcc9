"""`cuda_sm100`: our architecture-neutral CUDA kernels, and Triton matrix kernels shaped for Blackwell."""

from os import environ

from sieveops.backends.cuda.backend import CudaBackend, OpModule
from sieveops.backends.cuda.jit import toolchain_problem
from sieveops.backends.cuda.neutral import NEUTRAL_OPS
from sieveops.backends.cuda.sm100 import attention, indexer_topk, logits
from sieveops.backends.priorities import Priority
from sieveops.backends.triton import triton_problem
from sieveops.dispatch import Combination, Hardware, Support

ON_HOPPER = "SIEVEOPS_SM100_ON_HOPPER"
_MATRIX_OPS: dict[str, OpModule] = {
    "indexer_logits": logits,
    "indexer_topk": indexer_topk,
    "sparse_attention": attention,
}


class Sm100Backend(CudaBackend):
    name = "cuda_sm100"
    chips: tuple[str, ...] = ("sm100", "sm103")
    verification = "compiled for Blackwell; its source was run on an H100"

    def __init__(self) -> None:
        super().__init__({**NEUTRAL_OPS, **_MATRIX_OPS})

    def supports_combination(self, combination: Combination) -> Support:
        support, hardware = super().supports_combination(combination), combination.hardware
        if support and combination.op in _MATRIX_OPS and (problem := triton_problem(hardware)):
            return Support.no(problem)
        if support and _is_being_checked(hardware):
            return Support.yes(Priority.IF_FORCED, (f"on Hopper for checking, as {ON_HOPPER} asks",))
        return support

    def hardware_objections(self, hardware: Hardware) -> list[str]:
        if _is_being_checked(hardware):
            problem = None if hardware.assumed else toolchain_problem(hardware.name)
            return [problem] if problem else []
        return super().hardware_objections(hardware)


def _is_being_checked(hardware: Hardware) -> bool:
    return hardware.name == "sm90" and environ.get(ON_HOPPER, "").strip() == "1"
