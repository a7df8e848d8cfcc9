"""Random cases: the seed draws each one's shapes and options as well as its values.

Even-numbered ones keep to what tuned kernels serve, and odd-numbered ones roam.
"""

from collections.abc import Callable
from typing import Any

import torch

from sieveops._conformance import builders as build
from sieveops._conformance.buffers import STYLES
from sieveops._conformance.builders import BF16, FLOATS, SCORES
from sieveops._conformance.case import FULL, QUICK, Cases
from sieveops._conformance.scenes import HOLDINGS, INDEX_FORMATS, KV_FORMATS, PLAIN_FORMATS, can_hold
from sieveops._conformance.trial import Call, Trial
from sieveops._data.formats import E4M3, FORMATS


def _size(t: Trial, largest: int) -> int:
    """From 1 up, evenly in the logarithm, and half the time on or beside a power of two."""
    size = int(largest ** t.random.random())
    if _flip(t):
        size = (1 << size.bit_length() - 1) + t.random.randint(-1, 1)
    return max(size, 1)


def _flip(t: Trial, odds: float = 0.5) -> bool:
    return t.random.random() < odds


def _cache(t: Trial, formats: tuple[str, ...], roams: bool) -> dict[str, Any]:
    format, held = t.random.choice(formats), t.random.choice(HOLDINGS if roams else ("plain", "layered"))
    page_size = t.random.choice((1, 3, 16, 64, 100, 256) if roams else (64, 64, 128))
    return {"format": format, "held": held if can_hold(format, held) else "plain", "page_size": page_size}


def _requests(t: Trial, longest: int, most_rows: int) -> dict[str, Any]:
    count = _size(t, 6)
    lengths = [t.random.choice((0, _size(t, longest), t.random.randint(1, longest), longest)) for _ in range(count)]
    params = {"lengths": lengths, "rows": _size(t, most_rows), "kind": t.random.choice(("causal", "paged", "packed"))}
    if _flip(t):
        params |= {"rows": [_size(t, most_rows + 1) - _flip(t, 0.2) for _ in lengths], "padding": _size(t, 4) - 1}
    max_length = t.random.choice((None, None, max(lengths), _size(t, 2 * longest)))
    return {**params, "ratio": t.random.choice((1, 1, 4)), "max_length": max_length}


def _scoring(t: Trial, roams: bool) -> dict[str, Any]:
    formats = (*INDEX_FORMATS, *PLAIN_FORMATS) if roams else ("fp8_index", "fp8_index_split")
    heads = _size(t, 100) if roams else t.random.choice((32, 64))
    return {**_cache(t, formats, roams), **_requests(t, 5000, 9), "heads": heads}


def _store(t: Trial, roams: bool) -> Call:
    return build.store(t, count=_size(t, 300), dtype=t.random.choice(FLOATS), **_cache(t, tuple(FORMATS), roams))


def _gather(t: Trial, roams: bool) -> Call:
    shape = [_size(t, 20) for _ in range(t.random.randint(1, 2))]
    cache = _cache(t, tuple(FORMATS), roams)
    return build.gather(t, shape=shape, dtype=t.random.choice(FLOATS), any_scales=_flip(t), **cache)


def _quantize_query(t: Trial, roams: bool) -> Call:
    shape = _size(t, 40), _size(t, 70), _size(t, 300) if roams else 128
    return build.quantize_query(t, *shape, t.random.choice(FLOATS), t.random.choice((E4M3, torch.int8)))


def _indexer_logits(t: Trial, roams: bool) -> Call:
    return build.indexer_logits(t, out_dtype=t.random.choice(FLOATS), clean=_flip(t), **_scoring(t, roams))


def _topk(t: Trial, roams: bool) -> Call:
    k = _size(t, 5000) if roams else t.random.choice((512, 1024, 2048))
    params: dict[str, Any] = {"values": t.random.choice(list(SCORES)), "starts": _flip(t), "scores": _flip(t)}
    dtype, lengths = t.random.choice(FLOATS) if roams else torch.float32, t.random.choice((None, "uneven"))
    return build.topk(t, _size(t, 20), k // 2 + _size(t, 100_000), k, dtype=dtype, lengths=lengths, **params)


def _indexer_topk(t: Trial, roams: bool) -> Call:
    k = _size(t, 3000) if roams else t.random.choice((512, 1024, 2048))
    workspace = t.random.choice((1 << 18, 256 << 20))
    return build.indexer_topk(t, k=k, scores=_flip(t), workspace=workspace, **_scoring(t, roams))


def _sparse_attention(t: Trial, roams: bool) -> Call:
    cache = _cache(t, KV_FORMATS if roams else ("fp8_ds_mla", "fp8_ds_v4", "bf16"), roams)
    pattern = t.random.choice(("sorted", "holes", "late", "window", "all"))
    return build.sparse_attention(
        t,
        heads=_size(t, 130) if roams else t.random.choice((8, 12, 16, 32, 64, 96, 128)),
        k=_size(t, 1000) if roams else t.random.choice((128, 512, 1024)),
        dtype=None if roams else BF16,
        pattern=pattern,
        slots=_flip(t, 0.3),
        counts=_flip(t, 0.3),
        sink=_flip(t, 0.3),
        extra={"k": _size(t, 300), "pattern": "holes"} if _flip(t, 0.2) else None,
        returns=t.random.choice(("", "lse", "lse,max")),
        magnitude=t.random.choice((0.1, 1, 30)),
        spread=t.random.choice((0.1, 2, 6)),
        **cache,
        **_requests(t, 1200, 4),
    )


def _merge_partials(t: Trial, roams: bool) -> Call:
    shape = _size(t, 20), _size(t, 20), _size(t, 40), _size(t, 600) if roams else 512
    return build.merge_partials(t, *shape, dtype=t.random.choice(FLOATS), sink=_flip(t))


def _merge_topk(t: Trial, roams: bool) -> Call:
    width, k = (_size(t, 3000), _size(t, 3000)) if roams else (t.random.choice((512, 2048)),) * 2
    values = t.random.choice(list(SCORES))
    return build.merge_topk(t, _size(t, 9), _size(t, 9), width, k, values=values, is_sorted=not roams)


def _to_slots(t: Trial, _: bool) -> Call:
    return build.to_slots(t, k=_size(t, 3000), page_size=_size(t, 256), **_requests(t, 5000, 40))


def _window_indices(t: Trial, _: bool) -> Call:
    return build.window_indices(t, _size(t, 300), _size(t, 3000))


def _localize(t: Trial, _: bool) -> Call:
    world_size = _size(t, 16)
    return build.localize(t, _size(t, 40), _size(t, 3000), t.random.randrange(world_size), world_size, _size(t, 128))


def _check_drawn(t: Trial, draw: Callable[[Trial, bool], Call], roams: bool) -> None:
    t.check(draw(t, roams), style=t.random.choice(STYLES if roams else ("plain", "padded")))


def _random_cases(draw: Callable[[Trial, bool], Call], count: int) -> Cases:
    cases = Cases(draw.__name__.removeprefix("_"))
    for number in range(count):
        cases.add(f"random/{number}", QUICK if number < count // 4 else FULL, _check_drawn, draw=draw, roams=number % 2)
    return cases


GROUPS = (
    *(_random_cases(draw, 32) for draw in (_indexer_logits, _topk, _indexer_topk, _sparse_attention)),
    *(_random_cases(draw, 16) for draw in (_store, _gather, _merge_partials, _merge_topk)),
    *(_random_cases(draw, 8) for draw in (_quantize_query, _to_slots, _window_indices, _localize)),
)
