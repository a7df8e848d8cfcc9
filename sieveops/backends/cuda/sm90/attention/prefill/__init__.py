"""Attention over many rows, where work on keys can be shared between them.

Rows of few heads share a gather with their neighbours, and rows of many heads read fp8 keys that were widened once.
Whether that pays depends on the picks and the lengths, so small kernels decide it on the device. They leave two lists:
what the faster launch takes, and the rows for the usual kernel.
"""

from collections.abc import Iterator

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import Plan, Shape
from sieveops.backends.cuda.sm90.attention.prefill import shared_gather, widened_rows, widening
from sieveops.backends.cuda.sm90.attention.prefill.routes import Route
from sieveops.dispatch import SparseAttentionCall


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    for part in (widening, shared_gather, widened_rows):
        yield from part.variants(keys)


def prepare(call: SparseAttentionCall, shape: Shape, plan: Plan) -> Route | None:
    """What may take the place of `plan` for the call's first `shape.rows` rows."""
    if shape.keys.is_sliced or plan.splits > 1:
        return None
    if call.batch_invariant or call.extra_cache is not None or call.cache.num_pages == 0:
        return None
    if call.batch is not None and (call.batch.num_requests == 0 or call.batch.length_limit(call.cache) == 0):
        return None
    return (shared_gather if shape.heads <= shared_gather.MOST_HEADS else widened_rows).prepare(call, shape, plan)
