"""DeepSeek V4.1's formats, whose many small scales kernels must apply on their way to the tensor cores."""

from typing import Any

import torch

from sieveops._conformance import builders as build
from sieveops._conformance.case import FULL, QUICK, Cases
from sieveops._conformance.cases.attention_prefill import neighbours
from sieveops._conformance.oracles.stored_bytes import parts_of
from sieveops._conformance.shapes import uneven
from sieveops._conformance.trial import Call, Trial
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops.conformance import compare

attention, logits, picks = GROUPS = (Cases("sparse_attention"), Cases("indexer_logits"), Cases("indexer_topk"))
_FORMATS = ("fp8_ds_v41", "fp4_ds_v41")
_KEPT_BINADES = 14  # under an fp4_index key's largest scale
_UNWRITTEN = 0xFF


def _scale_bytes(cache: PagedCache) -> torch.Tensor:
    scales = parts_of(cache).scales
    assert scales is not None
    return scales.view


def _every_distance(t: Trial, **params: Any) -> Call:
    """Each row's query meets one group, whose scale lies anywhere in the range that a kernel must keep."""
    call = build.indexer_logits(t, format="fp4_index", **params)
    scales, q = _scale_bytes(call["cache"]), call["q"].view(torch.uint8).unflatten(2, (4, -1))
    lowest = t.among([0.0, 1.0, 60.0, 120.0, 200.0], *scales.shape[:2], 1)
    drawn = lowest + t.integers(0, _KEPT_BINADES + 1, *scales.shape)
    scales.copy_(drawn.byte().where(scales != _UNWRITTEN, scales))
    q *= (t.arange(len(q))[:, None] % 4 == t.arange(4))[:, None, :, None]
    return call.but(weights=call["weights"] * 2.0**20)


def _bits_of_a_row_alone(t: Trial, heads: int) -> None:
    call = build.indexer_logits(t, format="fp4_index", lengths=(300,), rows=(270,), heads=heads)
    together = t.check(call)
    for count in (1, 3):
        last, batch = slice(-count, None), Batch.causal(t.ints([300]), call["batch"].block_table)
        alone = t.check(call.but(q=call["q"][last], weights=call["weights"][last], batch=batch))
        if t.has_invariant_logits:
            compare.same_bits(alone, together[last], f"the last {count} rows alone")


def _bits_within_blocks(t: Trial, heads: int, page_size: int) -> None:
    scene: dict[str, Any] = {"format": "fp4_index", "lengths": (700, 300), "rows": 2, "page_size": page_size}
    call = build.indexer_topk(t, k=100, scores=True, heads=heads, **scene)
    whole, listed = t.check(call), t.check(call.but(within=t.arange(90).repeat(4, 1)))
    if t.has_invariant_logits:
        compare.same_bits(listed[1], whole[1], "the scores within every block")


logits.add("fp4/every_distance/decode", QUICK, _every_distance, lengths=(200, 31, 64, 130), heads=32)
logits.add("fp4/every_distance/prefill", QUICK, _every_distance, lengths=(200,), rows=(150,), heads=32)
for heads in (9, 27, 32, 64):
    logits.add(f"fp4/same_bits/h{heads}", QUICK, _bits_of_a_row_alone, heads=heads)
    picks.add(f"fp4/same_bits/h{heads}", QUICK, _bits_within_blocks, heads=heads, page_size=64 if heads % 2 == 0 else 3)
_SCENES: dict[str, dict[str, Any]] = {
    "one_row_and_several": {"lengths": (900, 0, 300, 2000, 33, 700), "rows": (1, 1, 4, 1, 0, 9), "padding": 2},
    "long_rows": {"lengths": (19000, 300, 17000), "page_size": 32},
    "pages_of_12": {"page_size": 12, "rows": 3},
    "packed": {"kind": "packed", "lengths": (300, 70), "rows": 40},
}
for name, scene in _SCENES.items():
    logits.add(f"fp4/{name}", QUICK, build.indexer_logits, format="fp4_index", heads=32, **scene)
picks.add("fp4/decode/32x128k", FULL, build.indexer_topk, 1, format="fp4_index", heads=32, lengths=uneven(32, 1 << 17))


def _layer(t: Trial, formats: tuple[str, str] = _FORMATS, k: int = 512, **params: Any) -> Call:
    extra = {"format": formats[1], "pattern": "sorted", "k": k, "ratio": 2}
    return build.sparse_attention(t, format=formats[0], pattern="window", k=128, sink=True, extra=extra, **params)


def _every_scale(t: Trial, format: str, heads: int) -> Call:
    """Each group of dimensions has a scale of its own, from all of e4m3's range or much of ue8m0's."""
    call = build.sparse_attention(t, format=format, heads=heads, k=100, pattern="holes", returns="lse,max")
    scales = _scale_bytes(call["cache"])
    groups = scales.shape[2]
    by_group = t.arange(groups) * 4 if format == "fp4_ds_v41" else t.arange(groups) * 3 + 105
    drawn = by_group + t.integers(0, 3, *scales.shape)
    scales.copy_(drawn.byte().where(scales != _UNWRITTEN, scales))
    exponents = by_group // 8 - 5 if format == "fp4_ds_v41" else by_group - 118
    return call.but(q=(call["q"] / exponents.exp2().repeat_interleave(512 // groups)).to(call["q"].dtype))


def _lse_near_zero(t: Trial, heads: int) -> Call:
    """A row of one key, in either cache, and small scores."""
    extra = {"format": "fp4_ds_v41", "lengths": (0, 1)}
    return build.sparse_attention(t, format="fp8_ds_v41", lengths=(1, 0), heads=heads, spread=0.1, extra=extra)


_SKEWED: dict[str, Any] = {"pattern": "all", "lengths": (40, 0, 300) * 7 + (6000,), "capacity": 1 << 15}
for heads in (8, 64):
    name = f"v41/h{heads}"
    attention.add(f"{name}/decode", QUICK, _layer, heads=heads, lengths=(3000, 300, 1))
    attention.add(f"{name}/verify", FULL, _layer, 1, heads=heads, lengths=uneven(32, 12000), rows=4)
    attention.add(f"{name}/prefill", QUICK, _layer, heads=heads, k=70, lengths=(260, 9), rows=(13, 9), padding=3)
    attention.add(f"{name}/long_prefill", FULL, _layer, 1, heads=heads, lengths=(5000, 130), rows=(700, 130))
    for formats in (_FORMATS[::-1], *((format, format) for format in _FORMATS)):
        attention.add(f"{name}/{'+'.join(formats)}", QUICK, _layer, formats=formats, heads=heads, k=70, page_size=7)
    attention.add(f"{name}/lse_near_zero", QUICK, _lse_near_zero, heads=heads)
    for format in _FORMATS:
        attention.add(f"{name}/every_scale/{format}", QUICK, _every_scale, format=format, heads=heads)
        attention.add(
            f"{name}/one_long_row/{format}", FULL, build.sparse_attention, format=format, heads=heads, **_SKEWED
        )
        attention.add(f"{name}/neighbours/{format}", FULL, neighbours, 1, format=format, heads=heads)
