"""`cuda_sm90`: tuned kernels for Hopper."""

from sieveops.backends.cuda.backend import CudaBackend, OpModule
from sieveops.backends.cuda.neutral import NEUTRAL_OPS
from sieveops.backends.cuda.sm90 import attention, backward, indexer_topk, logits
from sieveops.backends.cuda.sm90.logits import blocks
from sieveops.backends.cuda.sm90.picks import PICK_OPS
from sieveops.dispatch import Combination

_OPS: dict[str, OpModule] = {
    **NEUTRAL_OPS,
    **PICK_OPS,
    "indexer_logits": logits,
    "block_logits": blocks,
    "indexer_topk": indexer_topk,
    "sparse_attention": attention,
    "sparse_attention_backward": backward,
}


class Sm90Backend(CudaBackend):
    name = "cuda_sm90"
    chips = ("sm90",)
    verification = "run on an H100"

    def __init__(self) -> None:
        super().__init__(_OPS)

    def notes(self, combination: Combination) -> tuple[str, ...]:
        if combination.op == "sparse_attention":
            return attention.notes(combination)
        return logits.notes(combination) if combination.op in ("indexer_logits", "indexer_topk") else ()
