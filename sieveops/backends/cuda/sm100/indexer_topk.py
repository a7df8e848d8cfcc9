"""`indexer_topk` on Blackwell: the Triton logits, then the CUDA selection, for each run of rows that fits."""

from collections.abc import Iterable

from sieveops.backends.cuda import topk
from sieveops.backends.cuda.batch_view import batch_view
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm100 import logits
from sieveops.dispatch import Combination, IndexerTopkCall

features = ("return_scores",)


def objections(combination: Combination) -> list[str]:
    return logits.objections(combination)


def variants() -> Iterable[KernelSpec]:
    return topk.TOPK_OPS["topk"].variants()


def run(call: IndexerTopkCall) -> None:
    from sieveops.backends.cuda.sm100.logits_kernel import score
    from sieveops.backends.triton.indexer_topk import scored_runs
    from sieveops.backends.triton.lib.launch import device_for
    from sieveops.backends.triton.logits.run import MINUS_INFINITY_BITS

    view = batch_view(call.batch, call.cache, call.q.shape[0])
    for rows, scores in scored_runs(call, device_for(call.out.device), score, MINUS_INFINITY_BITS):
        out_scores = None if call.out_scores is None else call.out_scores[rows]
        topk.select_seen(scores, view, call.k, call.out[rows], out_scores, rows.start)
