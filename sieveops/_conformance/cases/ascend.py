"""The formats and options with which an Ascend NPU reads a cache in place, and the inputs that trip its kernels."""

from typing import Any

from sieveops._conformance import builders as build
from sieveops._conformance.case import QUICK, Cases
from sieveops._conformance.shapes import add_batch_cases
from sieveops._conformance.trial import Call, Trial

attention, picks = Cases("sparse_attention"), Cases("indexer_topk")
GROUPS = (attention, picks)
params: dict[str, Any]
_MIXED: dict[str, Any] = {"lengths": (0, 129, 512), "rows": (1, 3, 2)}
_VALID_COUNTS = (0, 1, 513, 0, 1025, 2048, 0)


def _partly_empty(t: Trial, **params: Any) -> Call:
    """Rows of only -1 over a cache that is not empty, beside rows that end just past a tile of 512."""
    call = build.sparse_attention(t, lengths=(2100,), rows=len(_VALID_COUNTS), k=2048, heads=8, **params)
    indices = call["indices"].where(t.arange(2048) < t.ints(_VALID_COUNTS)[:, None], -1)
    return call.but(indices=indices, plain_topk=False)


for route, params in (
    ("promised", {"format": "bf16_split", "returns": ""}),
    ("holes", {"format": "bf16_split", "returns": "", "pattern": "holes"}),
    ("lse", {"format": "bf16_split", "returns": "lse,max", "pattern": "holes"}),
):
    add_batch_cases(attention, build.sparse_attention, f"ascend/{route}/", k=40, heads=12, **params)

for format in ("bf16_split", "fp16_split", "int8_ascend_mla", "fp8_ascend_mla"):
    for width in (576, 512):
        for returns in ("", "lse"):
            name, params = f"{format}/{width}/{returns or 'no_lse'}", {"format": format, "width": width}
            attention.add(f"ascend/mixed/{name}", QUICK, build.sparse_attention, returns=returns, **params, **_MIXED)
            if format.endswith("split") or (width, returns) == (576, ""):
                attention.add(f"ascend/partly_empty/{name}", QUICK, _partly_empty, returns=returns, **params)
for name, params in (
    ("sink", {"sink": True}),
    ("heads96", {"heads": 96}),
    ("k2051", {"k": 2051}),
    ("rope_free_rows", {"format": "bf16", "dim": 512}),
):
    params = {"format": "bf16_split", "returns": "", **_MIXED, **params}
    attention.add(f"ascend/{name}", QUICK, build.sparse_attention, **params)

for format in ("int8_index_split", "fp8_index_split"):
    add_batch_cases(picks, build.indexer_topk, f"ascend/{format}/", format=format, heads=12, k=66, scores=True)
for format in ("int8_index_split", "fp8_index_split", "bf16", "fp16"):
    picks.add(f"ascend/{format}/mixed", QUICK, build.indexer_topk, format=format, k=128, **_MIXED)
    params = {"lengths": (2100, 300), "rows": (70, 1), "heads": 32, "page_size": 128}
    picks.add(f"ascend/{format}/prefill", QUICK, build.indexer_topk, format=format, **params)
