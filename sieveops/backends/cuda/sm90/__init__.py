"""`cuda_sm90`: tuned kernels for Hopper."""

from sieveops.backends.cuda._backend import CudaBackend, OpModule
from sieveops.backends.cuda._neutral import NEUTRAL_OPS

_OPS: dict[str, OpModule] = {
    **NEUTRAL_OPS,
}


class Sm90Backend(CudaBackend):
    name = "cuda_sm90"
    chips = ("sm90",)
    verification = "run on an H100"

    def __init__(self) -> None:
        super().__init__(_OPS)
