"""`indexer_logits`."""

import math
from functools import partial
from typing import Any

import torch

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FLOATS, FP16, FP32
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import (
    HOLDINGS,
    INDEX_FORMATS,
    KV_FORMATS,
    PLAIN_FORMATS,
    can_hold,
    empty_cache,
    empty_scene,
    fill,
    random_rows,
)
from sieveops._conformance.shapes import add_batch_cases, many_requests, uneven, with_batch
from sieveops._conformance.trial import Call, Trial
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._models import MODELS
from sieveops.conformance import compare, oracle

cases = Cases("indexer_logits")
GROUPS = (cases,)
logits = build.indexer_logits

add_batch_cases(cases, logits, heads=32)
add_batch_cases(cases, logits, "unclean/", clean=False)
add_batch_cases(cases, logits, "split/", format="fp8_index_split")
add_batch_cases(cases, logits, "bf16/", format="bf16", page_size=16)

for format in (*INDEX_FORMATS, *PLAIN_FORMATS):
    cases.add(f"format/{format}", SMALL, logits, format=format)
    cases.add(f"format/{format}/verify", FULL, logits, format=format, lengths=uneven(5, 3000), rows=4, heads=32)
    cases.add(f"format/{format}/prefill", FULL, logits, format=format, lengths=(700, 90), rows=(200, 90), heads=32)
for format in (name for name in KV_FORMATS if name not in PLAIN_FORMATS):
    cases.add(f"format/{format}", FULL, logits, format=format, heads=4, dtype=BF16)
for format in ("fp8_index", "fp8_index_split", "bf16"):
    for held in (each for each in HOLDINGS if can_hold(format, each)):
        size = SMALL if (format, held) == ("fp8_index", "layered") else QUICK
        cases.add(f"held/{held}/{format}", size, logits, format=format, held=held)
    for dim in (32, 64):
        cases.add(f"dim/{format}/{dim}", QUICK if format == "fp8_index" else FULL, logits, format=format, dim=dim)
for dim in (1, 100, 576):
    cases.add(f"dim/bf16/{dim}", FULL, logits, format="bf16", dim=dim, heads=8)
for format, dtype in (
    ("fp8_index", BF16),
    ("fp8_index", FP16),
    ("fp8_index", FP32),
    ("fp8_index", torch.int8),
    ("fp4_index", BF16),
    ("fp4_index", FP16),
    ("fp4_index", torch.int8),
    ("int8_index_split", E4M3),
    ("int8_index_split", BF16),
    ("bf16", E4M3),
    ("bf16", FP16),
    ("fp32", BF16),
):
    size = SMALL if (format, dtype) == ("fp8_index", BF16) else QUICK if format == "fp8_index" else FULL
    cases.add(f"query/{label(dtype)}/{format}", size, logits, format=format, dtype=dtype)
for dtype in (FP16, BF16):
    cases.add(f"out/{label(dtype)}", SMALL, logits, out_dtype=dtype, max_length=151)
    cases.add(f"out/{label(dtype)}/verify", QUICK, logits, out_dtype=dtype, lengths=uneven(3, 2000), rows=5, heads=32)
    cases.add(f"out/{label(dtype)}/prefill", FULL, logits, out_dtype=dtype, lengths=(999,), rows=(600,), clean=False)
for heads in (1, 3, 8, 12, 17, 48, 96, 128, 130):
    cases.add(f"heads/{heads}", QUICK if heads in (1, 12, 17, 128) else FULL, logits, heads=heads, rows=2)
cases.add("unclean", SMALL, logits, clean=False, capacity=400)
cases.add("every_length_to_260", QUICK, logits, lengths=tuple(range(261)), heads=32)
cases.add("loose_bound", QUICK, logits, lengths=(1000, 3), capacity=1 << 20)
cases.add("loose_bound/unclean", QUICK, logits, lengths=(1000, 3), rows=2, capacity=1 << 20, clean=False)

for heads in sorted({model.index_heads for model in MODELS.values()}):
    shapes: dict[str, tuple[Any, int, dict[str, Any]]] = {
        "decode/1x8k": (QUICK, 0, {"lengths": (8191,)}),
        "decode/8x5k": (QUICK, 0, {"lengths": uneven(8, 5000)}),
        "decode/1x128k": (FULL, 0, {"lengths": (131072,)}),
        "decode/1x1m": (FULL, 1, {"lengths": ((1 << 20) - 1,)}),
        "decode/32x32k": (QUICK, 1, {"lengths": uneven(32, 32768)}),
        "decode/133x4k": (QUICK, 1, {"lengths": uneven(133, 4096)}),
        "decode/600x2k": (FULL, 1, {"lengths": uneven(600, 2048)}),
        "decode/one_long": (FULL, 1, {"lengths": (70,) * 40 + (100_000,) + (0, 1) * 11}),
        "verify/16x2": (QUICK, 1, {"lengths": uneven(16, 9000), "rows": 2}),
        "verify/40x4": (FULL, 1, {"lengths": uneven(40, 9000), "rows": 4}),
        "verify/5x16": (FULL, 0, {"lengths": uneven(5, 3000), "rows": 16}),
        "verify/ragged": (QUICK, 0, {"lengths": uneven(7, 2500), "rows": (1, 8, 3, 0, 16, 2, 5), "padding": 5}),
        "verify/compressed": (QUICK, 0, {"lengths": uneven(4, 9000), "rows": 6, "ratio": 4}),
        "prefill/300": (QUICK, 0, {"lengths": (300,), "rows": 300}),
        "prefill/chunk": (QUICK, 1, {"lengths": (6000,), "rows": (1031,)}),
        "prefill/mixed": (QUICK, 1, {"lengths": (3000, 515, 7000, 1, 90), "rows": (1, 515, 130, 1, 2), "padding": 7}),
        "prefill/4096": (FULL, 1, {"lengths": (4096,), "rows": 4096}),
        "prefill/packed": (
            QUICK,
            1,
            {"lengths": (2500, 301), "rows": (700, 301), "kind": "packed", "format": "fp8_index_split", "page_size": 1},
        ),
    }
    for name, (size, gpus, shape) in shapes.items():
        cases.add(f"heads{heads}/{name}", size, logits, gpus, heads=heads, clean=heads == 64, **shape)
        cases.add(f"heads{heads}/{name}/again", FULL, logits, 1, heads=heads, clean=heads != 64, **shape)


def _ones(t: Trial, heads: int, scales: torch.Tensor) -> Call:
    """One page, written byte by byte: 64 keys of ones, then their scales."""
    page = torch.cat([t.full(1, 64 * 128, dtype=E4M3).view(torch.uint8), scales.view(torch.uint8)])
    return Call(
        ops.indexer_logits,
        q=t.full(1, 1, heads, 128, dtype=E4M3),
        weights=t.full(1, 1, heads),
        cache=PagedCache("fp8_index", page.view(1, 64, 132)),
        batch=Batch(t.ints([64]), t.ints([[0]])),
    )


def _all_ones(t: Trial, heads: int) -> None:
    compare.exact(t.run(_ones(t, heads, t.full(1, 64))), t.full(128 * heads, 1, 64), "logits")


def _planar_page(t: Trial, heads: int) -> None:
    scales = t.arange(64) + 1.0
    compare.exact(t.run(_ones(t, heads, scales)), 128 * heads * scales[None], "logits")


def _empty_requests(t: Trial, requests: int) -> None:
    call = logits(t, lengths=(0,) * (requests - 1) + (1,))
    t.check(with_batch(call, lengths=t.ints([0] * requests)))
    t.check(call)


def _as_if_alone(t: Trial, rows: int) -> None:
    call = logits(t, lengths=(517, 260), rows=rows, kind="paged")
    together, batch = t.check(call), call["batch"]
    for row in range(2 * rows):
        one, table = slice(row, row + 1), batch.block_table[row // rows][None]
        alone = t.run(call.but(q=call["q"][one], weights=call["weights"][one], batch=Batch(batch.lengths[one], table)))
        if not t.has_invariant_logits:
            return
        compare.same_bits(alone, together[one], f"row {row} alone")


def _same_keys_paged(t: Trial, page_size: int, heads: int = 64) -> None:
    """The same keys in pages of 64 and of another size, where they also stand in the opposite order."""
    call, keys, results = logits(t, lengths=(1,), heads=heads), random_rows(t, 300, 128), []
    for size, order in ((64, t.arange(300)), (page_size, t.arange(300).flip(0))):
        scene = empty_scene(t, "fp8_index", (300,), page_size=size, max_length=300)
        oracle.store(scene.cache, keys, oracle.to_slots(order[None], scene.batch, scene.cache)[0])
        results.append(t.check(call.but(cache=scene.cache, batch=scene.batch))[:, order])
    if t.has_invariant_logits:
        compare.same_bits(results[1], results[0], "the logits of the same keys")


for heads in (1, 4, 8, 12, 16, 24, 32, 64):
    cases.add(f"all_ones/{heads}", SMALL if heads == 12 else QUICK, _all_ones, heads=heads)
for heads in (1, 64):
    cases.add(f"planar_page/{heads}", SMALL, _planar_page, heads=heads)
for requests in (31, 32, 33, 64):
    cases.add(f"empty_requests/{requests}", SMALL if requests == 33 else QUICK, _empty_requests, requests=requests)
for rows in (*range(1, 9), 16):
    cases.add(f"as_if_alone/{rows}", QUICK, _as_if_alone, rows=rows)
for page_size in (1, 2, 7, 16, 32, 48, 64, 128, 256):
    cases.add(f"page_size/{page_size}", SMALL if page_size == 7 else QUICK, _same_keys_paged, page_size=page_size)


@cases.define("prefill_equals_decode", QUICK)
def _prefill_equals_decode(t: Trial) -> None:
    call = logits(t, lengths=(700,), rows=(600,), heads=32)
    together, last = t.check(call), slice(599, 600)
    batch = Batch(t.ints([700]), call["batch"].block_table)
    alone = t.check(call.but(q=call["q"][last], weights=call["weights"][last], batch=batch))
    if t.has_invariant_logits:
        compare.same_bits(alone, together[last], "the last row alone")


@cases.define("out/float16/saturates", SMALL)
def _saturates(t: Trial) -> Call:
    call = logits(t, out_dtype=FP16)
    return call.but(weights=(call["weights"] - call["weights"].mean()) * 3000)


@cases.define("scales/zero_tiny_and_huge", QUICK)
def _extreme_scales(t: Trial) -> Call:
    call = logits(t, lengths=(256,))
    cache = call["cache"]
    for part, magnitude in zip(t.arange(cache.num_slots).chunk(3), (0, 1e-20, 1e20), strict=True):
        fill(t, cache, part, magnitude, any_scales=True)
    return call


@cases.define("scales/ue8m0_for_each_32", SMALL)
def _scales_for_each_32(t: Trial) -> Call:
    """Our writers repeat one scale, but readers must honour all four."""
    call = logits(t, format="fp8_index_ue8m0")
    scales = call["cache"].planes[0].flatten(1)[:, 64 * 128 :]
    scales -= (t.integers(0, 4, *scales.shape) * (scales != 0xFF)).to(torch.uint8)
    return call


@cases.define("scales/fp4_14_binades_apart", QUICK)
def _fp4_scales_far_apart(t: Trial) -> Call:
    """As far as a kernel must keep them. The query is zero where the keys are largest, so only the rest count."""
    call = logits(t, format="fp4_index", heads=32)
    scales = call["cache"].planes[0].flatten(1)[:, 64 * 64 :].unflatten(1, (64, 4))
    scales.copy_(t.ints([116, 130, 117, 123], torch.uint8).where(scales != 0xFF, scales))
    call["q"].view(torch.uint8)[..., 32:64] = call["q"].view(torch.uint8)[..., 96:] = 0
    return call


for held in ("layered", "misaligned", "padded_pages"):
    cases.add(f"held/{held}/fp4_index", QUICK, logits, format="fp4_index", held=held)
for page_size in (1, 7):
    cases.add(f"page_size/{page_size}/fp4_index", QUICK, logits, format="fp4_index", page_size=page_size, heads=32)


@cases.define("nan_in_a_later_row", QUICK)
def _nan_in_a_later_row(t: Trial) -> None:
    """The last row's own key, query and weights are NaN, which the rows beside it must not notice."""
    call = logits(t, lengths=(131,), rows=4, format="fp8_index_split")
    slot = int(oracle.to_slots(t.ints([[130]] * 4), call["batch"], call["cache"])[3])
    call["cache"].planes[0][divmod(slot, 64)] = 0xFF
    call["cache"].planes[1][divmod(slot, 64)] = call["weights"][3] = math.nan
    call["q"].view(torch.uint8)[3] = 0xFF
    t.check(call, rows=range(3))


@cases.define("empty_cache", SMALL)
def _empty_cache(t: Trial) -> Call:
    return logits(t).but(cache=empty_cache(t, "fp8_index", 0, 64))


@cases.define("empty_table", SMALL)
def _empty_table(t: Trial) -> Call:
    call = logits(t, max_length=70)
    return with_batch(call, block_table=call["batch"].block_table[:, :0])


@cases.define("packed/whole_cache", QUICK)
def _whole_cache(t: Trial) -> Call:
    call = logits(t, lengths=(300,), rows=5, kind="packed")
    fill(t, call["cache"], t.arange(call["cache"].num_slots))
    return call.but(batch=Batch(t.ints([1, 300, 10**6, 0, 65])))


def _many_requests(t: Trial, requests: int) -> Call:
    return many_requests(t, logits(t, lengths=(64,) * 8, heads=32), requests)


cases.add("requests/4096", QUICK, _many_requests, requests=4096)
cases.add("requests/70000", FULL, _many_requests, gpus=1, is_heavy=True, requests=70000)


@cases.define("offsets/516x1m", FULL, gpus=1, is_heavy=True)
def _wide_logits(t: Trial) -> None:
    call = logits(t, lengths=(1 << 20,), heads=4)
    batch = Batch(t.ints([1 << 20] * 516), call["batch"].block_table)
    q = call["q"].view(torch.uint8).repeat(516, 1, 1).view(E4M3)
    result = t.check_unguarded(call.but(q=q, weights=call["weights"].repeat(516, 1), batch=batch), rows=[0, 515])
    for row in (255, 256, 511, 512, 513, 515):
        compare.same_bits(result[row], result[0], f"row {row}, which repeats row 0")


@cases.define("offsets/past_4gb", FULL, is_heavy=True)
def _far_pages(t: Trial) -> None:
    """Three pages 2.2 GB apart."""
    call = logits(t, lengths=(64,), spare_pages=2)
    near = call["cache"].planes[0]
    pool = torch.empty(2 * (2**31 + 2**26) + near[0].numel(), dtype=torch.uint8, device=t.home)
    far = pool.as_strided((3, 64, 132), (2**31 + 2**26, 132, 1))
    far.copy_(near[call["batch"].block_table[0]].expand(3, 64, 132))
    batch = Batch(t.ints([190]), t.ints([[2, 0, 1]]))
    t.check_unguarded(call.but(cache=PagedCache("fp8_index", far), batch=batch))


def _random_indexer_logits(t: Trial, roams: bool) -> Call:
    return build.indexer_logits(t, out_dtype=t.random.choice(FLOATS), clean=draw.flip(t), **draw.scoring(t, roams))


draw.add_random_cases(cases, _random_indexer_logits, 32)
promises.add_promises(
    cases,
    tiny=partial(build.indexer_logits, rows=(2, 1), heads=32),
    serving={
        "": promises.over(build.indexer_logits, promises.LENGTHS),
        "ragged": promises.over(build.indexer_logits, promises.LENGTHS, heads=32, **promises.RAGGED),
    },
    largest=partial(build.indexer_logits, **promises.WIDE),
    growing=build.indexer_logits,
)
