"""The parameters and the variants of the kernels that select while scoring."""

from collections.abc import Iterator
from itertools import product

import torch

from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct
from sieveops.backends.cuda.sm90.logits import shapes
from sieveops.backends.cuda.sm90.shortlist.sizes import MOST_CANDIDATES, MOST_K
from sieveops.backends.cuda.topk import rows as topk

LISTS = Struct(
    "Shortlists",
    gates=POINTER,
    counts=POINTER,
    strides=POINTER,
    failed=POINTER,
    keep_from=POINTER,
    width=I32,
    k=I32,
    keep_first=I32,
    keep_last=I32,
)
SCAN_PARAMS = Struct("ScanParams", scoring=shapes.PARAMS, lists=LISTS, stride=I32, has_key_runs=I32)
GATE_PARAMS = Struct("GateParams", batch=BATCH_VIEW, lists=LISTS, slots=POINTER, first_row=I32, rows=I32, margin=F32)
FINISH_PARAMS = Struct("FinishParams", picking=topk.BATCH_PARAMS, lists=LISTS, resident_blocks=I32)
RESCORE_PARAMS = Struct(
    "RescoreParams",
    scoring=shapes.PARAMS,
    lists=LISTS,
    out=POINTER,
    out_scores=POINTER,
    out_stride=I64,
    out_scores_stride=I64,
)

# For each padded head count: as many passes as leave shared memory for the warps' sheets.
SCANS = {
    16: shapes.Shape("scan.cu", warpgroups=4, passes=8, blocks_per_sm=1, bytes_before_queries=143 << 10),
    32: shapes.Shape("scan.cu", warpgroups=4, passes=12, blocks_per_sm=1, bytes_before_queries=128 << 10),
    64: shapes.Shape("scan.cu", warpgroups=4, passes=14, blocks_per_sm=1, bytes_before_queries=109 << 10),
}
RESCORE = shapes.Shape("rescore.cu", warpgroups=3, passes=1, blocks_per_sm=1, bytes_before_queries=101 << 10)

GATE_THREADS = 256
GATES = KernelSpec("sm90/shortlist/gates.cu", "set_gates", GATE_PARAMS, (("THREADS", GATE_THREADS),))

FINISH_BLOCKS_PER_SM = 2
FINISH = KernelSpec(
    "sm90/shortlist/finish.cu",
    "finish_rows",
    FINISH_PARAMS,
    (
        *topk.spec(torch.float32, True).defines,
        ("LIST_ENTRIES", MOST_CANDIDATES),
        ("BLOCKS_PER_SM", FINISH_BLOCKS_PER_SM),
    ),
)


def scan(padded_heads: int, form: shapes.KeyForm) -> KernelSpec:
    spec = SCANS[padded_heads].spec(padded_heads, torch.float32, form)
    return spec._replace(source="sm90/shortlist/scan.cu", name="scan_keys", params=SCAN_PARAMS)


def rescore(padded_heads: int, form: shapes.KeyForm) -> KernelSpec:
    spec = RESCORE.spec(padded_heads, torch.float32, form)
    defines = (*spec.defines, ("MOST_K", MOST_K))
    return spec._replace(
        source="sm90/shortlist/rescore.cu", name="rescore_rows", params=RESCORE_PARAMS, defines=defines
    )


def variants() -> Iterator[KernelSpec]:
    yield from (GATES, FINISH)
    for form, heads in product(shapes.KEY_FORMS, shapes.PADDED_HEADS):
        if form.alignment == 16:
            yield from (scan(heads, form), rescore(heads, form))
