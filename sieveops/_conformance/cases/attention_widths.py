"""`sparse_attention` on the narrow keys of A.X K2 and the wide ones of dots3-note's windows, which need other tiles."""

from functools import partial
from typing import Any

from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.cases.attention_edges import batch_invariant, empty_rows
from sieveops._conformance.scenes import HOLDINGS, can_hold
from sieveops._conformance.shapes import add_batch_cases, uneven
from sieveops._conformance.trial import Call, Trial

_DECODE: dict[str, Any] = {"k": 700, "lengths": (3000, 300)}


def _add_options(cases: Cases, attention: promises.Builder, rope: int) -> None:
    add_batch_cases(cases, attention, "picked/", k=40, pattern="holes")
    add_batch_cases(cases, attention, "dense/", pattern="all")
    cases.add("rope_apart", SMALL, attention, rope=rope, sink=True, k=150, pattern="holes")
    cases.add("rope_apart/odd_split", QUICK, attention, rope=48)
    cases.add("counts", QUICK, attention, counts=True, rows=4, **_DECODE)
    cases.add("slots", QUICK, attention, slots=True, pattern="holes", **_DECODE)
    cases.add("extra", QUICK, attention, pattern="window", extra={"pattern": "holes", "k": 500}, lengths=(900, 2))
    cases.add("k/0", QUICK, attention, k=0)
    cases.add("no_indices/one_long_row", FULL, attention, pattern="all", lengths=(40, 0, 300, 6000), capacity=1 << 15)
    cases.add("indices/late", QUICK, attention, pattern="late", **_DECODE)
    for held in (each for each in HOLDINGS if can_hold("bf16", each)):
        cases.add(f"held/{held}", QUICK, attention, held=held, pattern="holes")
    for page_size in (1, 7, 256):
        cases.add(f"page_size/{page_size}", QUICK, attention, page_size=page_size, **_DECODE)
    for name, spread in (("flat", 0.05), ("peaked", 12), ("negative_scale", -2), ("zero_scale", 0)):
        for format in ("bf16", "fp16"):
            params: dict[str, Any] = {"format": format, "magnitude": 30, "spread": spread, "pattern": "holes"}
            cases.add(f"softmax/{name}/{format}", QUICK, attention, **params, **_DECODE)
    for heads in (1, 4, 16, 17, 33, 128):
        cases.add(f"heads/{heads}", QUICK, attention, heads=heads, sink=True, **_DECODE)


def _random_attention(attention: promises.Builder, t: Trial, roams: bool) -> Call:
    return attention(
        t,
        format=t.random.choice(("bf16", "fp16")) if roams else "bf16",
        heads=draw.size(t, 70) if roams else t.random.choice((4, 8, 16, 32)),
        k=draw.size(t, 1000),
        pattern=t.random.choice(("sorted", "holes", "late", "window", "all")),
        counts=draw.flip(t, 0.3),
        sink=draw.flip(t, 0.3),
        **draw.requests(t, 1200, 4),
    )


def _cases_of(form: str, dim: int, model_heads: int, k: int) -> Cases:
    cases = Cases("sparse_attention", form)
    keys: dict[str, Any] = {"format": "bf16", "dim": dim, "value_dim": build.VALUE_DIMS[dim]}
    attention: promises.Builder = partial(build.sparse_attention, **keys, heads=32, returns="lse,max")
    rope = dim - keys["value_dim"]
    _add_options(cases, attention, rope)
    cases.add("empty_rows", QUICK, empty_rows, k=600, heads=32, **keys)
    cases.add("batch_invariant", QUICK, batch_invariant, heads=32, k=300, lengths=(700, 40, 170), **keys)
    for heads in (model_heads // 8, model_heads):
        shape: dict[str, Any] = {"heads": heads, "k": k, **keys}
        for rows in (1, 8, 20, 33, 67, 133, 270):
            size, gpus = QUICK if rows in (1, 33) else FULL, int(rows > 8)
            cases.add(f"decode/h{heads}_t{rows}", size, attention, gpus, lengths=uneven(rows, 3 * k), **shape)
        cases.add(f"prefill/h{heads}", FULL, attention, 1, lengths=(5000, 130), rows=(400, 130), **shape)
        cases.add(f"batch_invariant/h{heads}_t140", QUICK, batch_invariant, 1, lengths=uneven(140, 2 * k), **shape)
    draw.add_random_cases(cases, partial(_random_attention, attention), 8)
    promises.add_serving_promises(cases, {"": promises.over(attention, promises.LENGTHS, k=k, rope=rope)}, gpus=1)
    return cases


GROUPS = (_cases_of("narrow", 160, 32, 2048), _cases_of("wide", 1088, 64, 513))
