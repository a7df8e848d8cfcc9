"""Random cases: the seed draws each one's shapes and options as well as its values.

Even-numbered ones keep to what tuned kernels serve, and odd-numbered ones roam.
"""

from collections.abc import Callable
from typing import Any

from sieveops._conformance.buffers import STYLES
from sieveops._conformance.case import FULL, QUICK, Cases
from sieveops._conformance.scenes import HOLDINGS, INDEX_FORMATS, PLAIN_FORMATS, can_hold
from sieveops._conformance.trial import Call, Trial


def size(t: Trial, largest: int) -> int:
    """From 1 up, evenly in the logarithm, and half the time on or beside a power of two."""
    size = int(largest ** t.random.random())
    if flip(t):
        size = (1 << size.bit_length() - 1) + t.random.randint(-1, 1)
    return max(size, 1)


def flip(t: Trial, odds: float = 0.5) -> bool:
    return t.random.random() < odds


def cache(t: Trial, formats: tuple[str, ...], roams: bool) -> dict[str, Any]:
    format, held = t.random.choice(formats), t.random.choice(HOLDINGS if roams else ("plain", "layered"))
    page_size = t.random.choice((1, 3, 16, 64, 100, 256) if roams else (64, 64, 128))
    return {"format": format, "held": held if can_hold(format, held) else "plain", "page_size": page_size}


def requests(t: Trial, longest: int, most_rows: int) -> dict[str, Any]:
    count = size(t, 6)
    lengths = [t.random.choice((0, size(t, longest), t.random.randint(1, longest), longest)) for _ in range(count)]
    params = {"lengths": lengths, "rows": size(t, most_rows), "kind": t.random.choice(("causal", "paged", "packed"))}
    if flip(t):
        params |= {"rows": [size(t, most_rows + 1) - flip(t, 0.2) for _ in lengths], "padding": size(t, 4) - 1}
    max_length = t.random.choice((None, None, max(lengths), size(t, 2 * longest)))
    return {**params, "ratio": t.random.choice((1, 1, 4)), "max_length": max_length}


def scoring(t: Trial, roams: bool) -> dict[str, Any]:
    formats = (*INDEX_FORMATS, *PLAIN_FORMATS) if roams else ("fp8_index", "fp8_index_split")
    heads = size(t, 100) if roams else t.random.choice((32, 64))
    return {**cache(t, formats, roams), **requests(t, 5000, 9), "heads": heads}


def _check_drawn(t: Trial, draw: Callable[[Trial, bool], Call], roams: bool) -> None:
    t.check(draw(t, roams), style=t.random.choice(STYLES if roams else ("plain", "padded")))


def add_random_cases(cases: Cases, draw: Callable[[Trial, bool], Call], count: int) -> None:
    """`draw` takes a trial and whether to roam."""
    for number in range(count):
        cases.add(f"random/{number}", QUICK if number < count // 4 else FULL, _check_drawn, draw=draw, roams=number % 2)
