"""Draws calls in awkward forms, each with the same work in our best form, so that one run finds what is slow."""

import math
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

import torch

from sieveops.bench.case import Case, Op

ROWS = 120
_OPS: tuple[Op, ...] = ("step", "logits", "topk", "indexer_topk", "attention")
_MOST_DECODE_PAIRS, _MOST_PREFILL_PAIRS = 1 << 25, 1 << 28  # of a row and a key, which bound the inputs' memory


class Twist(NamedTuple):
    """One way to make a call awkward, as changes to a case, and any that keep the best form's work the same."""

    name: str
    awkward: dict[str, Any]
    best: dict[str, Any]


def sweep(seed: int) -> list[Case]:
    """Rows take turns at the kinds of twist, and a third of them get a second one."""
    random, cases = Random(seed), []
    for number, kind in enumerate(islice(cycle(_KINDS), ROWS)):
        while not (possible := kind(work := _draw_work(random), random)):
            pass
        twists, awkward, best = [random.choice(possible)], work, work
        others = [each for each in _KINDS if each is not kind and not {each, kind} <= set(_OF_LENGTHS)]
        if random.random() < 1 / 3 and (more := [twist for each in others for twist in each(work, random)]):
            twists.append(random.choice(more))
        for twist in twists:
            awkward, best = replace(awkward, **twist.awkward), replace(best, **twist.best)
        shape = work.name + f"-b{work.batch}" * work.is_prefill + f"-k{work.k}" * (work.op != "logits")
        label = "-".join((f"sweep{seed}.{number}", shape, *(twist.name for twist in twists)))
        cases.append(replace(awkward, label=label, baseline=replace(best, label="in our best form")))
    return cases


def _between(random: Random, least: int, most: int) -> int:
    """Log-uniform."""
    return round(math.exp(random.uniform(math.log(least), math.log(most))))


def _draw_work(random: Random) -> Case:
    op, k = random.choice(_OPS), random.choice((512, 1024, 2048, 2048))
    if op != "logits" and random.random() < 0.3:
        batch = random.choice((1, 1, 2, 5, 16))
        rows_each, most_pairs = _between(random, 32, 4096 // batch), _MOST_PREFILL_PAIRS
    else:
        batch, rows_each, most_pairs = _between(random, 1, 256), random.choice((1, 1, 1, 2, 3, 4)), _MOST_DECODE_PAIRS
    # Every row sees more than k keys.
    context = _between(random, k + rows_each + 1, min(most_pairs // (batch * rows_each), 200_000))
    work = Case(op, batch, rows_each, context, k=k)
    if work.scores_keys:
        work = replace(work, index_heads=random.choice((32, 64)))
    if work.attends:
        format = random.choice(("fp8_ds_mla", "fp8_ds_mla", "fp8_ds_v4", "bf16"))
        work = replace(work, heads=random.choice((8, 16, 32, 64, 128)), format=format)
    if op == "attention" and random.random() < 0.5:  # which reads the block table
        work = replace(work, picks="shared" if work.rows_each > 1 else random.choice(("shared", "all")))
    return work


def _wide_table(work: Case, random: Random) -> list[Twist]:
    """Not for logits, whose result would grow with the bound."""
    length = work.context * random.choice((4, 16))
    return [Twist(f"table{length}", {"table_length": length}, {})] * (work.op != "logits" and _reads_table(work))


def _ragged(work: Case, random: Random) -> list[Twist]:
    mean = round(sum(replace(work, ragged=True).seq_lens) / work.batch)
    is_possible = work.scores_keys and work.batch > 1 and work.context >= 256 * work.rows_each
    return [Twist("ragged", {"ragged": True}, {"context": mean})] * is_possible


def _one_long(work: Case, random: Random) -> list[Twist]:
    skew = {"context": min(work.context, 8192), "longest": _between(random, 32 << 10, 256 << 10)}
    is_possible = (work.op == "indexer_topk" or work.picks == "all") and work.batch > 2 and work.rows_each == 1
    return [Twist("one{longest}among{context}".format(**skew), skew, skew | {"apart": True})] * is_possible


def _padding(work: Case, random: Random) -> list[Twist]:
    context = max(_between(random, 16, work.k // 2), work.rows_each)
    if work.op != "attention" or work.picks != "independent" or context >= work.k:
        return []
    short = {"context": context}
    return [
        Twist(f"{picks}{context}", short | {"picks": picks}, short | {"picks": "counted"})
        for picks in ("leading", "scattered")
    ]


def _pages(work: Case, random: Random) -> list[Twist]:
    size = random.choice((1, 2, 8, 16, 32, 48, 128, 256))
    return [Twist(f"pages{size}", {"page_size": size}, {})] * (work.op != "topk")


def _formats(work: Case, random: Random) -> list[Twist]:
    """Those of the same width, and about as many bytes or fewer."""
    index = ("fp8_index_ue8m0", "fp4_index") * work.scores_keys
    rows = ("fp8_ds_mla_nope", "fp8_ds_v41", "fp4_ds_v41") * (work.attends and work.format == "fp8_ds_v4")
    fields = (("index_format", index), ("format", rows))
    return [Twist(f"as_{name}", {field: name}, {}) for field, names in fields for name in names]


def _dtypes(work: Case, random: Random) -> list[Twist]:
    casts = [
        *[("weights", torch.bfloat16), ("index_q", torch.bfloat16)] * work.scores_keys,
        *[("scores", torch.bfloat16), ("scores", torch.float16), ("lengths", torch.int64)] * (work.op == "topk"),
        *[("q", torch.float16)] * (work.attends and work.format != "bf16"),
        *[("slots", torch.int64)] * (work.op == "attention" and work.picks == "independent"),
        *[("positions", torch.int64)] * (work.picks == "shared"),
        *[("block_table", torch.int64)] * _reads_table(work),
    ]
    twists = [Twist(f"{str(cast[1]).removeprefix('torch.')}_{cast[0]}", {"cast": cast}, {}) for cast in casts]
    return twists + [Twist("int64_lengths", {"int64_lengths": True}, {})] * _reads_table(work)


def _reads_table(work: Case) -> bool:
    return work.scores_keys or work.picks in ("shared", "all")


_OF_LENGTHS = (_wide_table, _ragged, _one_long, _padding)  # which exclude each other
_KINDS = (*_OF_LENGTHS, _pages, _formats, _dtypes)
