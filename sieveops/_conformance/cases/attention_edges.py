"""`sparse_attention` where the right answer is known by heart, or is easy to get wrong."""

import math
from typing import Any

import torch

from sieveops import ops
from sieveops._conformance import builders as build
from sieveops._conformance.builders import BF16
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.cases.storage import far_cache
from sieveops._conformance.scenes import INT32_MAX, empty_cache, fill, garbage
from sieveops._conformance.shapes import MIB, many_requests, peak_memory_within, uneven, with_batch
from sieveops._conformance.trial import Call, Trial, same_results
from sieveops._data.batch import Batch
from sieveops.conformance import compare, oracle

cases = Cases("sparse_attention")
GROUPS = (cases,)
params: dict[str, Any]
attention = build.sparse_attention


@cases.define("lse_is_natural_log", SMALL)
def _natural_log(t: Trial) -> None:
    call = attention(t, lengths=(8,), returns="lse,max")
    _, lse, largest = t.check(call.but(q=call["q"] * 0))
    compare.exact((lse - math.log(8)).abs() < 2e-4, torch.ones_like(lse, dtype=torch.bool), "lse = ln 8")
    compare.exact(largest, torch.zeros_like(largest), "max")


def empty_rows(t: Trial, k: int, heads: int, **params: Any) -> Call:
    """Rows that are empty by their length, by their indices and by their count, with every kind of sink."""
    call = attention(t, lengths=(0, k, k, k), k=k, heads=heads, returns="lse,max", **params)
    call["indices"][1] = -1
    sinks = t.floats([-math.inf, 0, 1e4, math.inf, -1e4, 90, -90, 1])
    return call.but(counts=t.ints([k, k, 0, k]), sink=sinks.repeat(heads // 8), plain_topk=False)


cases.add("empty_rows", SMALL, empty_rows, k=32, heads=8)
cases.add("empty_rows/k2048", QUICK, empty_rows, k=2048, heads=64)


def _one_token(t: Trial, format: str, k: int, column: int) -> None:
    cache, indices = empty_cache(t, format, 3, 64), t.full(-1, 1, k, dtype=torch.int32)
    indices[0, column] = 70
    fill(t, cache, indices)
    q = t.normal(1, 16, cache.dim).to(BF16)
    out = t.run(Call(ops.sparse_attention, q=q, cache=cache, indices=indices, scale=0.07, batch=None))
    compare.exact(out, oracle.gather(cache, t.ints([70]))[:, :512].to(BF16).expand(1, 16, 512), "out")


for format in ("fp8_ds_mla", "fp8_ds_v4", "bf16"):
    cases.add(f"one_token/{format}", SMALL, _one_token, format=format, k=64, column=0)
    cases.add(f"one_token/{format}/last_column", QUICK, _one_token, format=format, k=2048, column=2047)


@cases.define("repeated_indices", SMALL)
def _repeated(t: Trial) -> Call:
    call = attention(t, lengths=(3, 40), k=40)
    return call.but(indices=t.among([0, 0, 0, 0, 1, 2], 2, 40).int(), plain_topk=False)


def _garbage_indices(t: Trial, slots: bool) -> Call:
    call = attention(t, lengths=(150, 90, 64, 70), slots=slots)
    counts = t.ints([2**32 + 3, INT32_MAX, -(2**32) + 9, 65], torch.int64)
    return call.but(indices=garbage(t, call["indices"].long(), 0.5), counts=counts, plain_topk=False)


cases.add("garbage/indices/int64", SMALL, _garbage_indices, slots=False)
cases.add("garbage/slots/int64", QUICK, _garbage_indices, slots=True)


def _ramp(t: Trial, first: float, last: float, rows: int, dim: int) -> Call:
    """Scores run from `first` to `last` along the indices, so the running maximum always moves, or never does."""
    cache, slots = empty_cache(t, "fp8_ds_mla" if dim == 576 else "bf16", 33, 64, dim), t.arange(2048) + 64
    keys, q = t.normal(2048, dim), t.normal(rows, 64, dim)
    keys[:, -1], q[..., -1] = torch.linspace(first, last, 2048, device=t.home), 32
    oracle.store(cache, keys, slots)
    arguments = {"indices": slots.expand(rows, -1), "scale": 1 / 32, "batch": None, "return_lse": True}
    return Call(ops.sparse_attention, q=q.to(BF16), cache=cache, value_dim=build.VALUE_DIMS[dim], **arguments)


for name, first, last in (
    ("rising", -200, 200),
    ("slowly_rising", 0, 25),
    ("falling", 200, -200),
    ("very_negative", -3000, -3000),
    ("very_positive", 3000, 3000),
):
    for group, dim in (("softmax", 576), ("narrow/softmax", 160), ("wide/softmax", 1088)):
        cases.add(f"{group}/{name}", QUICK, _ramp, first=first, last=last, rows=1, dim=dim)
        cases.add(f"{group}/{name}/unsplit", FULL, _ramp, 1, first=first, last=last, rows=140, dim=dim)


@cases.define("softmax/cancelling_splits", QUICK)
def _cancelling(t: Trial) -> Call:
    """The halves' results nearly cancel, which partials rounded to 16 bits cannot show."""
    cache, slots = empty_cache(t, "bf16", 32, 64), t.arange(2048)
    signs = torch.where(slots < 1024, 1, -1)[:, None]
    oracle.store(cache, t.normal(2048, 576) + signs * t.normal(576) * 4, slots)
    q = t.full(0, 1, 64, 576, dtype=BF16)
    return Call(ops.sparse_attention, q=q, cache=cache, indices=slots[None], scale=0.07, batch=None)


def _nan_in_a_later_row(t: Trial, pattern: str) -> None:
    """The last row's own token and query are NaN, which the rows beside it must not notice."""
    call = attention(t, format="bf16", lengths=(131,), rows=4, k=192, pattern=pattern)
    slots = oracle.to_slots(t.ints([[130]] * 4), call["batch"], call["cache"])[3]
    oracle.store(call["cache"], t.full(math.nan, 1, 576), slots)
    call["q"][3] = math.nan
    t.check(call, rows=range(3))


for pattern in ("sorted", "all"):
    cases.add(f"nan_in_a_later_row/{pattern}", QUICK, _nan_in_a_later_row, pattern=pattern)


@cases.define("rope_free/ignores_the_rope", QUICK)
def _ignores_the_rope(t: Trial) -> Call:
    call = attention(t, heads=64)
    return call.but(q=call["q"][..., :512])


@cases.define("scales/zero", QUICK)
def _zero_scales(t: Trial) -> Call:
    call = attention(t, heads=64, slots=True)
    fill(t, call["cache"], call["indices"][:, ::3], 0, any_scales=True)
    return call


@cases.define("empty_cache", SMALL)
def _empty_cache(t: Trial) -> Call:
    return attention(t).but(cache=empty_cache(t, "fp8_ds_mla", 0, 64), plain_topk=False)


@cases.define("empty_table", QUICK)
def _empty_table(t: Trial) -> Call:
    call = attention(t, pattern="holes", max_length=70)
    return with_batch(call, block_table=call["batch"].block_table[:, :0])


def batch_invariant(t: Trial, **params: Any) -> None:
    call = attention(t, batch_invariant=True, kind="paged", **params)
    together, batch, count = t.check(call), call["batch"], len(call["q"])
    for rows in (slice(0, 1), slice(count - 1, count), slice(1, count // 2 + 1)):
        indices = None if call["indices"] is None else call["indices"][rows]
        part = call.but(q=call["q"][rows], indices=indices, batch=Batch(batch.lengths[rows], batch.block_table[rows]))
        same_results(t.run(part), [each[rows] for each in together], f"of rows {rows.start}:{rows.stop} alone")


cases.add("batch_invariant", SMALL, batch_invariant, lengths=(150, 40, 70), heads=8)
cases.add("batch_invariant/k2048", QUICK, batch_invariant, lengths=uneven(5, 5000), k=2048, heads=64)
cases.add("batch_invariant/no_indices", QUICK, batch_invariant, lengths=(700, 100, 1500, 30), pattern="all")
for heads in (16, 128):
    params = {"lengths": uneven(140, 5000), "k": 2048, "heads": heads}
    cases.add(f"batch_invariant/h{heads}_t140", QUICK, batch_invariant, 1, **params)
cases.add("batch_invariant/t600", FULL, batch_invariant, 1, lengths=uneven(600, 700), k=512, format="bf16")


def _many_requests(t: Trial, requests: int) -> None:
    call = many_requests(t, attention(t, lengths=(64,) * 8, heads=8), requests)
    t.check(call, rows=None if requests < 5000 else [*range(64), *range(65500, 65600), *range(requests - 64, requests)])


cases.add("requests/4096", FULL, _many_requests, requests=4096)
cases.add("requests/70000", FULL, _many_requests, gpus=1, is_heavy=True, requests=70000)


@cases.define("offsets/past_4gb", FULL, is_heavy=True)
def _far_slots(t: Trial) -> None:
    cache, slots = far_cache(t)
    q = t.normal(1, 64, 576).to(BF16).repeat(3, 1, 1)
    call = Call(ops.sparse_attention, q=q, cache=cache, indices=slots[:, None], scale=0.07, batch=None)
    out = t.check_unguarded(call).to(t.home)
    compare.exact(out, out[:1].expand_as(out), "the outputs for one token at three slots")
    t.check_unguarded(call.but(indices=slots[:, None] % 64, batch=Batch(slots % 64 + 1, slots[:, None] // 64)))


@cases.define("memory/8192_rows", FULL, gpus=1, is_heavy=True)
def _hidden_memory(t: Trial) -> None:
    call = t.move(attention(t, lengths=(8192,), rows=8192, heads=64, k=64, returns=""))
    out = peak_memory_within(t, call, 256 * MIB)  # half the size of the output
    compare.verify(call.op, out, rows=[0, 63, 4096, 8191], **call.arguments)
