"""The benchmark tables. Limits and targets are for an H100 SXM."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from sieveops.bench.case import INDEX_DIM, Case

_FP8_FLOP_PER_MICROSECOND = 1520e6
_PATTERNS = ("clustered", "sorted", "reversed", "tied")
_BETWEEN_TARGET = 0.9


def _sweep(base: Case, **columns: Sequence[Any]) -> list[Case]:
    """One case for each position in the equally long columns."""
    rows = zip(*columns.values(), strict=True)
    return [replace(base, **dict(zip(columns, row, strict=True))) for row in rows]


def _by_batch(base: Case, *rows: tuple[int, float | None, float], triton: float | None = None) -> list[Case]:
    """Takes (batch, limit, target) rows. The Triton fallback has targets from batch 32 on."""
    return [
        replace(base, batch=batch, limit=limit, target=target, triton_target=triton if batch >= 32 else None)
        for batch, limit, target in rows
    ]


def _decode() -> list[Case]:
    step, attention = Case("step", heads=16, gate=True), Case("attention", heads=16)
    v4 = Case("attention", heads=64, format="fp8_ds_v4", k=512)
    return [
        *_by_batch(replace(step, heads=128), (1, 4, 1.5), (8, 18, 1.3), (32, 68, 1.15), (128, 271, 1.05), triton=0.6),
        *_by_batch(step, (1, 4, 1.75), (8, 18, 1.45), (32, 64, 1.3), (128, 249, 1.15), triton=0.6),
        *_sweep(replace(step, batch=32), rows_each=(3, 4), target=(1.6, 1.3)),
        replace(step, batch=32, context=128 << 10, ragged=True, target=1.3),
        *_by_batch(Case("logits"), (1, 1.4, 1.0), (32, 45, 1.0), (128, 180, 1.0), triton=0.9),
        *_by_batch(Case("logits", rows_each=3), (32, 48, 2.2), (128, 192, 2.2), triton=0.9),
        *_by_batch(Case("logits", rows_each=4), (32, 49, 1.1), (128, 197, 1.6), triton=0.9),
        *_by_batch(Case("topk"), (1, 1.2, 1.7), (32, 1.4, 1.5), (128, 5.6, 1.3), triton=2.0),
        *_by_batch(Case("topk", context=128 << 10), (1, 1.2, 1.0), (32, 5.4, 1.4), (128, 21.5, 1.4), triton=2.0),
        *_by_batch(attention, (1, 2.9, 2.3), (8, 6.6, 2.0), (32, 19, 1.9), (128, 69, 1.45), triton=0.7),
        *_by_batch(replace(attention, heads=64), (1, 2.9, 1.7), (32, 19, 1.4), (128, 69, 1.15)),
        *_by_batch(replace(attention, heads=128), (1, 2.9, 1.6), (32, 23, 1.15), (128, 91, 1.05), triton=0.5),
        *_by_batch(replace(attention, format="bf16"), (1, 3.5, 6.0), (32, 29, 1.7), (128, 104, 1.05)),
        *_by_batch(v4, (1, None, 1.5), (32, None, 1.4), (128, None, 1.2)),
        Case("host", heads=128, target=1.5),
    ]


def _prefill() -> list[Case]:
    logits, contexts = Case("logits", rows_each=4096, target=1.0), (32 << 10, 128 << 10)
    attention = Case("attention", rows_each=4096, format="bf16", gate=True)
    return [
        *_sweep(replace(logits, limit=1356), packed=(True, False)),
        *_sweep(replace(logits, index_heads=32, limit=678), packed=(True, False)),
        *_sweep(Case("topk", rows_each=4096), context=contexts, limit=(180, 688), target=(1.1, 1.4)),
        *_sweep(
            Case("indexer_topk", rows_each=4096, gate=True), context=contexts, limit=(1356, 5697), target=(1.0, 1.05)
        ),
        *_sweep(attention, heads=(64, 128, 16), limit=(1460, 2921, 1258), target=(1.0, 1.0, 1.25)),
        replace(attention, heads=16, format="fp8_ds_mla", limit=915, target=1.4),
    ]


def _between() -> list[Case]:
    """Shapes off the decode table's grid, and scores that defeat a guessed threshold."""
    batches, contexts = (3, 20, 48, 96, 200), (5000, 50_000, 200_000)
    step = Case("step", heads=16)
    cases = [
        *(replace(step, heads=heads, batch=batch) for heads in (16, 128) for batch in batches),
        *(replace(step, context=context, batch=batch) for context in contexts for batch in (3, 48)),
        *(replace(step, heads=heads, batch=20) for heads in (8, 12, 32)),
        *(replace(step, batch=batch, scores=scores) for scores in _PATTERNS for batch in (1, 32)),
        *(Case("logits", batch) for batch in batches),
        *(Case("logits", 20, context=context) for context in contexts),
        *(Case("topk", batch) for batch in batches),
        *(Case("topk", batch, context=context) for context in contexts for batch in (3, 48)),
        *(Case("topk", batch, scores=scores) for scores in _PATTERNS for batch in (1, 32, 128)),
        *(Case("attention", batch, heads=heads) for heads in (16, 128) for batch in batches),
        *(Case("attention", batch, heads=heads) for heads in (8, 12, 32) for batch in (3, 48)),
        *(Case("indexer_topk", rows_each=4096, scores=scores) for scores in _PATTERNS),
    ]
    return [replace(case, target=_BETWEEN_TARGET) for case in cases]


def _scaling() -> list[Case]:
    """Time over the limit is constant when time follows the row-key pairs. The peers would hold up to 32 GiB."""
    base = Case("indexer_topk", rows_each=8192, has_peer=False)
    flop_per_key = base.rows * 2 * base.index_heads * INDEX_DIM
    return [
        replace(base, context=keys, limit=round((keys - base.rows / 2) * flop_per_key / _FP8_FLOP_PER_MICROSECOND))
        for keys in (100 << 10, 256 << 10, 512 << 10, 1024 << 10)
    ]


SUITES = {"decode": _decode(), "prefill": _prefill(), "between": _between(), "scaling": _scaling()}


def select_cases(suites: Sequence[str], patterns: Sequence[str] = (), *, shrink: bool = False) -> list[Case]:
    """The suites' cases whose names match a shell-style pattern; all of them if there is none."""
    cases = [case.shrunk() if shrink else case for suite in suites for case in SUITES[suite]]
    by_name = {case.name: case for case in cases}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in by_name):
            raise ValueError(f"no row of {' or '.join(suites)} matches {pattern!r}; --list shows their names")
    return [case for name, case in by_name.items() if any(fnmatchcase(name, each) for each in patterns or ("*",))]
