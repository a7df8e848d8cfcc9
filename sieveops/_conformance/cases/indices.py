"""`to_slots`, `window_indices` and `localize`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.scenes import INT32_MAX, empty_cache, garbage
from sieveops._conformance.shapes import add_batch_cases, uneven
from sieveops._conformance.trial import Call, Trial
from sieveops._data.batch import Batch
from sieveops.conformance import compare

slots, windows, shards = GROUPS = Cases("to_slots"), Cases("window_indices"), Cases("localize")
params: dict[str, Any]

add_batch_cases(slots, build.to_slots)
for page_size in (1, 2, 7, 256):
    slots.add(f"page_size/{page_size}", QUICK, build.to_slots, page_size=page_size, lengths=(3000, 700), k=2051)
slots.add("k/0", SMALL, build.to_slots, k=0)
slots.add("layered_cache", QUICK, build.to_slots, held="layered")
slots.add("prefill", QUICK, build.to_slots, lengths=(5000, 600), rows=(300, 600), padding=4, k=2048)
slots.add("requests/70000", FULL, build.to_slots, lengths=uneven(70000, 16), rows=(1,) * 70000, k=5, page_size=4)


@slots.define("by_heart", SMALL)
def _slots_by_heart(t: Trial) -> None:
    positions, batch = t.ints([[0, 64, 99, -1, 128, INT32_MAX]]), Batch(t.ints([100]), t.ints([[7, 3]]))
    got = t.run(Call(ops.to_slots, positions=positions, batch=batch, cache=empty_cache(t, "bf16", 8, 64)))
    compare.exact(got, t.ints([[448, 192, 227, -1, -1, -1]]), "slots")


def _wide_positions(t: Trial, builder: Callable[..., Call]) -> Call:
    call = builder(t, k=200)
    return call.but(positions=garbage(t, call["positions"].long(), 0.5))


@slots.define("in_place", QUICK)
def _in_place(t: Trial) -> None:
    call = build.to_slots(t, lengths=(5000, 600), k=2048)
    placed = t.admit(t.place(call))
    compare.verify(call.op, t.launch(placed.but(out=placed["positions"])), **call.arguments)


for rows, window, size in (
    (0, 4, SMALL),
    (3, 0, SMALL),
    (9, 1, SMALL),
    (9, 128, SMALL),
    (40, 2051, QUICK),
    (70000, 5, FULL),
):
    windows.add(f"shape/{rows}x{window}", size, build.window_indices, rows=rows, window=window)


@windows.define("by_heart", SMALL)
def _windows_by_heart(t: Trial) -> None:
    got = t.run(Call(ops.window_indices, lengths=t.ints([5, 2, 0, -INT32_MAX - 1, INT32_MAX]), window=3))
    last = [INT32_MAX - 3, INT32_MAX - 2, INT32_MAX - 1]
    compare.exact(got, t.ints([[2, 3, 4], [0, 1, -1], [-1] * 3, [-1] * 3, last]), "positions")


for rank, world_size, interleave in ((0, 1, 1), (1, 2, 1), (2, 3, 5), (7, 8, 64), (0, 4, 2**30)):
    params = {"rank": rank, "world_size": world_size, "interleave": interleave}
    shards.add(f"rank{rank}_of_{world_size}/interleave{interleave}", SMALL, build.localize, **params)
for rows, k, size in (
    (0, 4, SMALL),
    (3, 0, SMALL),
    (1, 1, QUICK),
    (33, 2051, QUICK),
    (2, 20000, QUICK),
    (70000, 5, FULL),
):
    shards.add(f"shape/{rows}x{k}", size, build.localize, rows=rows, k=k)


slots.add("garbage/positions/int64", QUICK, _wide_positions, builder=build.to_slots)
shards.add("garbage/positions/int64", QUICK, _wide_positions, builder=build.localize)


def _random_to_slots(t: Trial, _: bool) -> Call:
    return build.to_slots(t, k=draw.size(t, 3000), page_size=draw.size(t, 256), **draw.requests(t, 5000, 40))


draw.add_random_cases(slots, _random_to_slots, 8)
promises.add_promises(
    slots,
    tiny=partial(build.to_slots, rows=(2, 1), kind="packed"),
    serving={"": promises.over(build.to_slots, promises.LENGTHS, k=2048)},
    largest=partial(build.to_slots, **promises.WIDE),
    growing=partial(build.to_slots, k=2048),
)


def _random_window_indices(t: Trial, _: bool) -> Call:
    return build.window_indices(t, draw.size(t, 300), draw.size(t, 3000))


draw.add_random_cases(windows, _random_window_indices, 8)
promises.add_promises(
    windows,
    tiny=build.window_indices,
    serving={"": build.window_indices},
    largest=partial(build.window_indices, rows=promises.MOST_ROWS),
)


def _random_localize(t: Trial, _: bool) -> Call:
    world_size = draw.size(t, 16)
    return build.localize(
        t, draw.size(t, 40), draw.size(t, 3000), t.random.randrange(world_size), world_size, draw.size(t, 128)
    )


draw.add_random_cases(shards, _random_localize, 8)
promises.add_promises(
    shards,
    tiny=build.localize,
    serving={"": partial(build.localize, k=2048)},
    largest=partial(build.localize, rows=promises.MOST_ROWS),
)
