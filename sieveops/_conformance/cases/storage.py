"""`store`, `gather` and `quantize_query`."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.buffers import copy_of
from sieveops._conformance.builders import BF16, FLOATS, FP16, FP32
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.oracles.stored_bytes import E2M1, parts_of
from sieveops._conformance.scenes import (
    HOLDINGS,
    PLAIN_FORMATS,
    can_hold,
    empty_cache,
    fill,
    garbage,
)
from sieveops._conformance.trial import Call, Trial, same_memory
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops.conformance import compare, oracle

store, gather, quantize = GROUPS = Cases("store"), Cases("gather"), Cases("quantize_query")
_QUANTISED = [name for name, spec in FORMATS.items() if spec.layout(128).scales]
_FAR_SLOTS = (5, 3273604, 6547207)  # in pages of 656-byte tokens: just past 2^31 and 2^32 bytes
_KNOWN_ROW = (6, -6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, 0.5, -3)


def _hard_rows(t: Trial, dim: int) -> Tensor:
    """Maxima on and beside the scale's boundaries and floor, ties in the rounding, zeros and very large values."""
    peaks = [448 * 2.0**e * (1 + step) for e in (-20, -9, 0, 3) for step in (-(2.0**-24), 0, 2.0**-23)]
    peaks += [0, 1e-30, 9.9e-5, 1e-4, 1.1e-4, 127, 1e6]
    rows = (t.uniform(len(peaks), dim) * 2 - 1) * 0.99
    rows[:, ::32] = t.among([1.0, -1.0], len(peaks), 1)
    ladder = t.arange(127).to(torch.uint8).view(E4M3).float()
    fp8_ties = t.among((ladder[1:] + ladder[:-1]) / 2, 2, dim) * t.among([1, -1], 2, dim)
    int8_ties = t.integers(-127, 127, 2, dim) + 0.5
    fp8_ties[:, ::32], int8_ties[:, ::32] = 448, 127
    return torch.cat([rows * t.floats(peaks)[:, None], fp8_ties, int8_ties])


def _hard_fp4_rows(t: Trial, dim: int) -> Tensor:
    """The same for e2m1. Ties in the scale count too, and ties under a scale that only a true division keeps."""
    peaks = [6 * 2.0**e * (1 + step) for e in (-126, -9, 0) for step in (-(2.0**-24), 0, 2.0**-23)]
    peaks += [0, 1e-40, 1e-5, 6 * 1.5 * 2**-9, 6 * 1.0625, 6 * 1.1875, 6 * 448, 1e6, 1e37]
    rows = (t.uniform(len(peaks), dim) * 2 - 1) * 0.99
    rows[:, ::16] = t.among([1.0, -1.0], len(peaks), 1)
    ties = t.among([0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 8, dim) * t.among([1, -1], 8, dim)
    ties[:, ::16] = 6
    return torch.cat([rows * t.floats(peaks)[:, None], ties * (1 + t.arange(8)[:, None] / 8)])


def _rounding(t: Trial, format: str) -> Call:
    cache = empty_cache(t, format, 2, 16)
    values = (_hard_fp4_rows if parts_of(cache).values.dtype == E2M1 else _hard_rows)(t, cache.dim)
    return Call(ops.store, cache=cache, values=values, slots=t.permutation(32)[: len(values)])


def _padded_rows(t: Trial, format: str) -> Call:
    call = build.store(t, format, 3)
    call["values"][1:] = math.nan
    return call.but(slots=t.ints([5, -1, -1]))


def _unspecified_slots(t: Trial, format: str) -> None:
    """A slot named twice or given a non-finite value may hold anything, but its neighbours may not."""
    call = build.store(t, format, 6).but(slots=t.ints([3, 4, 4, 5, 6, 7]))
    call["values"][4, ::7] = t.among([math.nan, math.inf], len(call["values"][4, ::7])).to(BF16)
    written, expected = t.run(call), copy_of(call["cache"])
    oracle.store(**call.but(cache=expected).arguments)
    for cache in (written, expected):
        oracle.store(cache, t.full(0, 2, cache.dim), t.ints([4, 6]))
    same_memory(written, expected)


def _fixed_scale(t: Trial, scale: float) -> Call:
    call = build.store(t, "fp8", 20, dtype=FP32)
    call["cache"].planes[1].fill_(scale)
    return call


def _garbage_slots(t: Trial, op: str) -> Call:
    call = build.store(t, count=40) if op == "store" else build.gather(t, shape=(40,))
    return call.but(slots=garbage(t, call["slots"].long(), 0.6, call["cache"].num_slots))


def _every_byte(t: Trial, format: str, dtype: torch.dtype) -> Call:
    """Readers honour every code, and any finite scale from 0 up."""
    cache, slots = empty_cache(t, format, 1, 16), t.arange(16)
    fill(t, cache, slots)
    values, scales, *_ = parts_of(cache)
    assert scales is not None
    codes = (t.arange(values.view.numel()) % 256).view(1, 16, -1)
    values.view.copy_(codes.where(codes % 128 != 127, 126) if values.dtype == E4M3 else codes)
    if format != "fp8":
        exponents = t.integers(-10 if scales.dtype == E4M3 else -24, 6, 16, scales.count).double()
        odd = 1 if scales.dtype == torch.uint8 else t.among([0, 1, 1.37, 1.999], 16, scales.count)
        scales.write(slots, exponents.exp2().float() * odd)
    return Call(ops.gather, cache=cache, slots=slots, dtype=dtype)


def _by_heart(t: Trial, format: str, first_scale: int, expected: tuple[str, ...]) -> None:
    """`expected` holds the first bytes of the values and of the scales, of a row, of 1.25 times it, and of zeros."""
    cache = empty_cache(t, format, 3, 1)
    row = torch.nn.functional.pad(t.floats(_KNOWN_ROW), (0, cache.dim - len(_KNOWN_ROW)))
    values = torch.stack([row, row * 1.25, torch.zeros_like(row)]).to(BF16)
    written = t.run(Call(ops.store, cache=cache, values=values, slots=t.arange(3)))
    for token, known in zip(written.planes[0][:, 0], expected, strict=True):
        for start, text in zip((0, first_scale), known.split(";"), strict=True):
            want = t.ints(list(bytes.fromhex(text)), torch.uint8)
            compare.exact(token[start : start + len(want)], want, f"the bytes from {start}")


def far_cache(t: Trial) -> tuple[PagedCache, Tensor]:
    """A 4.3 GB cache, unwritten but for one token at each of three far-apart slots."""
    plane = torch.empty(_FAR_SLOTS[-1] // 64 + 1, 64, 656, dtype=torch.uint8, device=t.home)
    cache, slots = PagedCache("fp8_ds_mla", plane), t.ints(_FAR_SLOTS)
    plane[slots // 64] = 0xFF
    oracle.store(cache, t.normal(1, 576).expand(3, 576), slots)
    return cache, slots


@store.define("offsets/past_4gb", FULL, is_heavy=True)
def _store_far(t: Trial) -> None:
    cache, slots = far_cache(t)
    values, near = t.normal(3, 576).to(BF16), empty_cache(t, "fp8_ds_mla", 3, 1)
    call = t.move(Call(ops.store, cache=cache, values=values, slots=slots))
    t.launch(call)
    oracle.store(near, values, t.arange(3))
    written = torch.stack([call["cache"].planes[0][divmod(slot, 64)] for slot in _FAR_SLOTS])
    compare.same_bits(written, near.planes[0][:, 0], "the stored tokens")


@gather.define("offsets/past_4gb", FULL, is_heavy=True)
def _gather_far(t: Trial) -> None:
    cache, slots = far_cache(t)
    t.check_unguarded(Call(ops.gather, cache=cache, slots=slots))


for format in FORMATS:
    store.add(f"format/{format}", SMALL, build.store, format=format)
    store.add(f"format/{format}/fp32", QUICK, build.store, format=format, count=130, dtype=FP32, page_size=64)
    store.add(f"format/{format}/fp16", FULL, build.store, format=format, count=33, dtype=FP16, page_size=1)
    store.add(f"padded_rows/{format}", QUICK, _padded_rows, format=format)
    store.add(f"unspecified_slots/{format}", QUICK, _unspecified_slots, format=format)
    gather.add(f"format/{format}", SMALL, build.gather, format=format)
    gather.add(f"format/{format}/fp32", QUICK, build.gather, format=format, shape=(3, 43), dtype=FP32, any_scales=True)
    gather.add(f"format/{format}/fp16", FULL, build.gather, format=format, dtype=FP16, page_size=1, any_scales=True)
    for held in (each for each in HOLDINGS if can_hold(format, each)):
        size = QUICK if format in ("bf16", "fp8_ds_mla", "fp8_ds_v4", "fp8_index", "fp8_index_split") else FULL
        store.add(f"held/{held}/{format}", size, build.store, format=format, held=held)
        gather.add(f"held/{held}/{format}", size, build.gather, format=format, held=held)
    layout = FORMATS[format].layout((*FORMATS[format].dims, 576)[0])
    if layout.dim >= 512 and format != "fp8_ds_mla_nope":
        store.add(
            f"rope_apart/{format}", SMALL if format == "fp8_ds_mla" else QUICK, build.store, format=format, rope=64
        )
    if len(layout.widths) > 1:
        size = SMALL if format == "fp8_ds_mla" else QUICK
        store.add(f"rope_free/{format}", size, build.store, format=format, count=3, width=512, rope=0)
    for dim in FORMATS[format].dims[1:] or ((1, 100, 128, 1030) if format in PLAIN_FORMATS else ()):
        size = FULL if format in ("fp16", "fp32") else QUICK
        store.add(f"dim/{format}/{dim}", size, build.store, format=format, dim=dim)
        gather.add(f"dim/{format}/{dim}", size, build.gather, format=format, dim=dim)

for format in _QUANTISED:
    size = SMALL if format in ("fp8_ds_v4", "fp8_index", "int8_index_split", "fp4_ds_v41", "fp4_index") else QUICK
    store.add(f"rounding/{format}", size, _rounding, format=format)
    gather.add(f"every_byte/{format}/float32", size, _every_byte, format=format, dtype=FP32)
    gather.add(f"every_byte/{format}/bfloat16", QUICK, _every_byte, format=format, dtype=BF16)

# What DeepSeek V4.1's reference code makes of these rows.
for format, first_scale, expected in (
    ("fp4_index", 64, ("f7 20 42 64 86 d1; 7f", "e6 10 22 43 85 c1; 80", "00; 01")),
    ("fp4_ds_v41", 256, ("f7 20 42 64 86 d1; 38 01", "f7 20 42 64 86 d1; 3a 01", "00; 01 01")),
    ("fp8_ds_v41", 512, ("7c fc 58 64; 79", "77 f7 52 5f; 7a", "00; 69")),
):
    store.add(f"by_heart/{format}", SMALL, _by_heart, format=format, first_scale=first_scale, expected=expected)

for format in ("fp8_ds_mla", "fp8_ds_v4", "fp8_index", "fp4_index"):
    for page_size in (1, 2, 7, 256):
        store.add(f"page_size/{format}/{page_size}", QUICK, build.store, format=format, page_size=page_size)
        gather.add(f"page_size/{format}/{page_size}", QUICK, build.gather, format=format, page_size=page_size)
    for count, size, gpus in ((1, QUICK, 0), (4097, QUICK, 0), (70000, FULL, 1)):
        store.add(f"rows/{format}/{count}", size, build.store, gpus, format=format, count=count, page_size=64)
        gather.add(f"rows/{format}/{count}", size, build.gather, gpus, format=format, shape=(count,), page_size=64)

store.add("rope_apart/odd_split", QUICK, build.store, rope=100)
store.add("rows/0", SMALL, build.store, count=0)
store.add("garbage_slots", SMALL, _garbage_slots, op="store")
store.add("fixed_scale/saturating", QUICK, _fixed_scale, scale=0.001)
store.add("fixed_scale/odd", SMALL, _fixed_scale, scale=0.37)
gather.add("rows/0", SMALL, build.gather, shape=(2, 0))
gather.add("garbage_slots", SMALL, _garbage_slots, op="gather")


@gather.define("empty_cache", SMALL)
def _gather_from_nothing(t: Trial) -> Call:
    return Call(ops.gather, cache=empty_cache(t, "fp8_ds_mla", 0, 64), slots=t.ints([0, -1, 5]))


def _query_rounding(t: Trial, dtype: torch.dtype) -> Call:
    q = _hard_rows(t, 128)[None]
    return Call(ops.quantize_query, q=q, weights=t.normal(*q.shape[:2]), dtype=dtype)


def _fp4_query(t: Trial, **params: Any) -> Call:
    return build.quantize_query(t, **params).but(fp4=True)


@quantize.define("fp4/rounding", SMALL)
def _fp4_query_rounding(t: Trial) -> Call:
    q = _hard_fp4_rows(t, 128)[None]
    return Call(ops.quantize_query, q=q, weights=t.normal(*q.shape[:2]), fp4=True)


@quantize.define("fp4/by_heart", SMALL)
def _fp4_query_by_heart(t: Trial) -> None:
    q = torch.nn.functional.pad(t.floats([[_KNOWN_ROW]]), (0, 128 - len(_KNOWN_ROW)))
    codes, weights = t.run(Call(ops.quantize_query, q=q, weights=t.floats([[1]]), fp4=True))
    compare.exact(codes.float()[0, 0, :12] * weights[0], t.floats([6, -6, 0, 1, 1, 2, 2, 4, 4, 0, 0.5, -3]), "q")


quantize.add("fp4/bfloat16", SMALL, _fp4_query, heads=32)
quantize.add("fp4/int8", QUICK, _fp4_query, dtype=torch.int8, source=FP16)
for dim in (32, 96, 576):
    quantize.add(f"fp4/dim/{dim}", QUICK, _fp4_query, heads=5, dim=dim)
for dtype in (E4M3, torch.int8):
    quantize.add(f"rounding/{label(dtype)}", SMALL, _query_rounding, dtype=dtype)
    for source in FLOATS:
        size = SMALL if source == BF16 else QUICK
        quantize.add(f"{label(source)}_to_{label(dtype)}", size, build.quantize_query, source=source, dtype=dtype)
    for rows, heads, dim in ((0, 64, 128), (1, 1, 1), (5, 12, 64), (3, 17, 100), (2, 3, 576), (515, 32, 128)):
        name = f"shape/{rows}x{heads}x{dim}/{label(dtype)}"
        quantize.add(name, QUICK, build.quantize_query, rows=rows, heads=heads, dim=dim, dtype=dtype)
quantize.add("shape/70000x4x128", FULL, build.quantize_query, gpus=1, rows=70000, heads=4)


def _random_store(t: Trial, roams: bool) -> Call:
    return build.store(
        t, count=draw.size(t, 300), dtype=t.random.choice(FLOATS), **draw.cache(t, tuple(FORMATS), roams)
    )


draw.add_random_cases(store, _random_store, 16)
promises.add_promises(
    store,
    tiny=partial(build.store, rope=64),
    serving={
        "": partial(build.store, count=40, page_size=64),
        "index": partial(build.store, format="fp8_index", count=40, page_size=64),
    },
    largest=partial(build.store, count=promises.MOST_TOKENS, page_size=1),
)


def _random_gather(t: Trial, roams: bool) -> Call:
    shape = [draw.size(t, 20) for _ in range(t.random.randint(1, 2))]
    cache = draw.cache(t, tuple(FORMATS), roams)
    return build.gather(t, shape=shape, dtype=t.random.choice(FLOATS), any_scales=draw.flip(t), **cache)


draw.add_random_cases(gather, _random_gather, 16)
promises.add_promises(
    gather,
    tiny=partial(build.gather, shape=(3, 5)),
    serving={"": partial(build.gather, shape=(300,), page_size=64)},
    largest=partial(build.gather, shape=(promises.MOST_TOKENS,), page_size=1),
)


def _random_quantize_query(t: Trial, roams: bool) -> Call:
    shape = draw.size(t, 40), draw.size(t, 70), draw.size(t, 300) if roams else 128
    return build.quantize_query(t, *shape, t.random.choice(FLOATS), t.random.choice((E4M3, torch.int8)))


draw.add_random_cases(quantize, _random_quantize_query, 8)
promises.add_promises(
    quantize,
    tiny=partial(build.quantize_query, heads=8),
    serving={"": build.quantize_query},
    largest=partial(build.quantize_query, rows=promises.MOST_ROWS),
)
