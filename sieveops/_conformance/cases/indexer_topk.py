"""`indexer_topk`."""

import math
from functools import partial
from typing import Any

from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.scenes import INDEX_FORMATS, INT32_MAX, PLAIN_FORMATS, empty_cache
from sieveops._conformance.shapes import MIB, add_batch_cases, many_requests, peak_memory_within, uneven
from sieveops._conformance.trial import Call, Trial, same_results, verifier_of
from sieveops._data.batch import Batch
from sieveops._models import MODELS
from sieveops.conformance import compare, oracle

cases = Cases("indexer_topk")
GROUPS = (cases,)
params: dict[str, Any]
picks = build.indexer_topk

add_batch_cases(cases, picks, heads=32, k=66)
add_batch_cases(cases, picks, "scores/", k=100, scores=True)
add_batch_cases(cases, picks, "k2048/", k=2048)

for format in (*INDEX_FORMATS, *PLAIN_FORMATS):
    cases.add(f"format/{format}", SMALL, picks, format=format, k=70, scores=format == "fp8_index", heads=32)
    cases.add(f"format/{format}/k2048", QUICK, picks, format=format, lengths=(5000, 2049, 2048, 9), page_size=128)
for held in ("layered", "padded_pages", "misaligned"):
    cases.add(f"held/{held}", QUICK, picks, held=held, lengths=(3000, 700), k=512)
for page_size in (1, 16, 256):
    cases.add(f"page_size/{page_size}", QUICK, picks, page_size=page_size, lengths=(3000, 700), k=512)
for k in (0, 1, 133, 2051, 5000):
    cases.add(f"k/{k}", QUICK, picks, k=k, lengths=(6000, k + 1, k, 2), scores=True)
cases.add("query/bfloat16", QUICK, picks, dtype=BF16, lengths=(3000, 700), k=512)
cases.add("heads/12", QUICK, picks, heads=12, lengths=(3000, 700), k=512)
cases.add("loose_bound", QUICK, picks, lengths=(3000, 3), rows=2, capacity=1 << 20)

for heads, k in sorted({(model.index_heads, model.k) for model in MODELS.values()}):
    ratio = 1 if k == 2048 else 4
    shapes: dict[str, tuple[Any, int, dict[str, Any]]] = {
        "decode/1x9k": (QUICK, 0, {"lengths": (9001,)}),
        "decode/short": (QUICK, 0, {"lengths": (k * ratio, 1, k * ratio - 1, 700, 0)}),
        "decode/1x160k": (FULL, 0, {"lengths": (163840,)}),
        "decode/32x32k": (QUICK, 1, {"lengths": uneven(32, 32768)}),
        "decode/150x9k": (FULL, 1, {"lengths": uneven(150, 9000), "scores": True}),
        "verify/8x4": (QUICK, 1, {"lengths": (*uneven(7, 20000), k * ratio + 2), "rows": 4}),
        "verify/ragged": (
            QUICK,
            0,
            {"lengths": uneven(5, 5000), "rows": (3, 1, 0, 7, 2), "padding": 3, "scores": True},
        ),
        "prefill/3000": (FULL, 1, {"lengths": (3000,), "rows": 3000}),
        "prefill/mixed": (QUICK, 1, {"lengths": (9000, 515, 7000, 1), "rows": (1, 515, 300, 1), "padding": 7}),
    }
    for name, (size, gpus, shape) in shapes.items():
        cases.add(f"heads{heads}_k{k}/{name}", size, picks, gpus, heads=heads, k=k, ratio=ratio, **shape)


def _any_workspace(t: Trial, workspace: int, **params: Any) -> None:
    call = picks(t, **params)
    chunked = t.check(call.but(max_workspace_bytes=workspace))
    if t.has_invariant_logits:
        same_results(chunked, t.run(call), "with a small workspace")


cases.add("workspace/none", SMALL, _any_workspace, workspace=0, lengths=(90, 70), rows=(2, 1), padding=1, k=32)
for kind in ("causal", "paged", "packed"):
    params = {"lengths": (900, 700, 300), "k": 128, "kind": kind, "workspace": 100_000}
    cases.add(f"workspace/{kind}/uniform", QUICK, _any_workspace, rows=11, scores=True, **params)
    cases.add(f"workspace/{kind}/ragged", QUICK, _any_workspace, rows=(25, 1, 12), padding=3, **params)


def _tied(t: Trial, length: int, k: int) -> None:
    """With no weights every logit is exactly zero, and our own kernels give ties to the lowest positions."""
    call = picks(t, lengths=(length, length - 1), k=k)
    result = t.check(call.but(weights=call["weights"] * 0))
    if t.has_invariant_logits:
        compare.exact(result, t.arange(k).expand(2, k), "positions")


cases.add("ties", SMALL, _tied, length=150, k=32)
cases.add("ties/k2048", QUICK, _tied, length=20000, k=2048)


def _short_rows(t: Trial, scores: bool) -> None:
    """A row that sees k positions or fewer gets them all, even if they score NaN."""
    call = picks(t, lengths=(64, 5), k=64, scores=scores, capacity=200)
    result = t.run(call.but(weights=call["weights"] * math.nan))
    compare.exact(result[0] if scores else result, oracle.window_indices(t.ints([64, 5]), 64), "positions")


cases.add("short_rows", SMALL, _short_rows, scores=False)
cases.add("short_rows/scores", QUICK, _short_rows, scores=True)


@cases.define("loose_bound/past_the_table", QUICK)
def _bound_past_the_table(t: Trial) -> None:
    """Logits of that width would take 8 GiB a row."""
    call = picks(t, lengths=(300, 70) * 20, k=128)
    tight = call["batch"]
    loose = call.but(batch=Batch.causal(tight.lengths, tight.block_table, max_length=INT32_MAX))
    verifier_of(call)(t.run(loose))


@cases.define("empty_cache", QUICK)
def _empty_cache(t: Trial) -> Call:
    return picks(t, k=32, scores=True).but(cache=empty_cache(t, "fp8_index", 0, 64))


@cases.define("requests/70000", FULL, gpus=1, is_heavy=True)
def _many_requests(t: Trial) -> Call:
    return many_requests(t, picks(t, lengths=(64,) * 8, heads=32, k=16), 70000)


def _within_budget(t: Trial, rows: int, keys: int, heads: int, budget: int) -> None:
    call = t.move(picks(t, lengths=(keys,), rows=(rows,), heads=heads, workspace=budget))
    result = peak_memory_within(t, call, budget)
    compare.verify(call.op, result, rows=[0, 1, rows // 2, rows - 1], **call.arguments)
    if t.has_invariant_logits:
        compare.exact(result, t.launch(call.but(max_workspace_bytes=16 * budget)), "positions under the budget")


cases.add("memory/512x32k", QUICK, _within_budget, gpus=1, rows=512, keys=32768, heads=32, budget=48 * MIB)
cases.add(
    "memory/4096x256k", FULL, _within_budget, gpus=1, is_heavy=True, rows=4096, keys=262144, heads=4, budget=256 * MIB
)


def _random_indexer_topk(t: Trial, roams: bool) -> Call:
    k = draw.size(t, 3000) if roams else t.random.choice((512, 1024, 2048))
    workspace = t.random.choice((1 << 18, 256 << 20))
    return build.indexer_topk(t, k=k, scores=draw.flip(t), workspace=workspace, **draw.scoring(t, roams))


draw.add_random_cases(cases, _random_indexer_topk, 32)
promises.add_promises(
    cases,
    tiny=partial(build.indexer_topk, rows=2, heads=32, k=66),
    serving={
        "": promises.over(build.indexer_topk, promises.LENGTHS),
        "ragged": promises.over(build.indexer_topk, promises.LENGTHS, heads=32, scores=True, **promises.RAGGED),
    },
    largest=partial(build.indexer_topk, **promises.WIDE),
    growing=build.indexer_topk,
)
