"""Which backend each chip gets, worked out from the backends' predicates, and how far that has been checked."""

from collections.abc import Sequence

from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._dispatch.overrides import AUTO
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape

_OPS = ("store", "indexer_logits", "topk", "sparse_attention", "merge_partials")
_COMPILED, _MODELLED = "compiled only", "modelled only"

# Examples of each chip, and what has been done on it. A chip is "run" once the full conformance suite passes there.
_CHIPS = {
    "cpu": ("any", "run on hardware (x86-64)"),
    "sm80": ("A100", _COMPILED),
    "sm89": ("L40, RTX 4090", _COMPILED),
    "sm90": ("H100, H200, H20", "run on hardware (H100)"),
    "sm100": ("B200, GB200", _COMPILED),
    "sm103": ("B300", _COMPILED),
    "sm120": ("RTX 5090", _COMPILED),
    "gfx942": ("MI300X", _COMPILED),
    "gfx950": ("MI355X", _COMPILED),
    "a2": ("Ascend A2", _MODELLED),
    "a3": ("Ascend A3", _MODELLED),
    "a5": ("Ascend A5", _MODELLED),
}


def support_table() -> list[list[str]]:
    """A header and a row for each chip, on a DeepSeek V3.2 decode step in that chip's preferred formats."""
    rows = [["chip", "such as", *_OPS, "checked"]]
    for chip, hardware in KNOWN_HARDWARE.items():
        examples, checked = _CHIPS[chip]
        chosen = (explain_sample(op, hardware, Shape(), AUTO).backend or "none" for op in _OPS)
        rows.append([chip, examples, *chosen, checked])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
