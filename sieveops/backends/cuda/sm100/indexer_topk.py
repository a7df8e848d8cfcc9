"""`indexer_topk` on Blackwell: the Triton logits, then the CUDA selection, for each run of rows that fits."""

from collections.abc import Callable, Iterable

from sieveops.backends.cuda import topk
from sieveops.backends.cuda.batch_view import batch_view, with_tensors_of
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.partition import Partition, prepared_by_partition
from sieveops.backends.cuda.sm100 import logits
from sieveops.dispatch import Combination, IndexerLogitsCall, IndexerTopkCall

features = ("return_scores",)


def objections(combination: Combination) -> list[str]:
    return logits.objections(combination)


def variants() -> Iterable[KernelSpec]:
    return topk.TOPK_OPS["topk"].variants()


@prepared_by_partition
def run(call: IndexerTopkCall, partition: Partition) -> Callable[[IndexerTopkCall], None]:
    from sieveops.backends.triton.indexer_topk import cut_into_runs

    rows, (runs, width) = call.q.shape[0], cut_into_runs(call)
    if len(runs) > 1:
        return _run_in_parts

    def scoring_of(call: IndexerTopkCall) -> IndexerLogitsCall:
        out = call.weights.new_empty(rows, width)
        return IndexerLogitsCall(
            q=call.q, weights=call.weights, cache=call.cache, batch=call.batch, clean=False, out=out
        )

    like, first_view = scoring_of(call), batch_view(call.batch, call.cache, rows)
    score, select = logits.run.prepare(like), topk.prepare_seen(like.out, call.k, call.out, call.out_scores, partition)

    def launch(call: IndexerTopkCall) -> None:
        scoring = scoring_of(call)
        score(scoring)
        select(scoring.out, with_tensors_of(call.batch, first_view), call.out, call.out_scores)

    return launch


def _run_in_parts(call: IndexerTopkCall) -> None:
    from sieveops.backends.cuda.sm100.logits_kernel import score
    from sieveops.backends.triton.indexer_topk import scored_runs
    from sieveops.backends.triton.lib.launch import device_for
    from sieveops.backends.triton.logits.run import MINUS_INFINITY_BITS

    view = batch_view(call.batch, call.cache, call.q.shape[0])
    for rows, scores in scored_runs(call, device_for(call.out.device), score, MINUS_INFINITY_BITS):
        out_scores = None if call.out_scores is None else call.out_scores[rows]
        topk.select_seen(scores, view, call.k, call.out[rows], out_scores, rows.start)
