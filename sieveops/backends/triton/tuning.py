"""The tiles that `sieveops tune` tries, and a device on which to try them."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import triton

from sieveops.backends.triton.lib.chips import CHIPS, AttentionTile, Chip, LogitsTile
from sieveops.backends.triton.lib.launch import Device, Launch

_FEW = AttentionTile(heads=16, keys=32, warps=4, stages=2, programs=1, pinned=True, late_sum=True)
_IN_REGISTERS = _FEW._replace(stages=1, ahead=True)
_MORE_ATTENTION_TILES = (
    _FEW,
    _FEW._replace(keys=16, stages=3),
    _IN_REGISTERS,
    _FEW._replace(stages=3, keys=64, warps=8),
    _IN_REGISTERS._replace(heads=32, warps=8),
    _IN_REGISTERS._replace(heads=64, warps=8, late_sum=False),
    _FEW._replace(heads=32, warps=8),
)
_ATTENTION_PROGRAMS = (1, 2, 3)
# Keys, warps and stages.
_DECODE_SHAPES = ((128, 4, 2), (128, 4, 3), (64, 4, 3), (256, 8, 2))
_PREFILL_SHAPES = ((128, 4, 2), (128, 4, 3), (64, 4, 3), (128, 8, 3))
_DECODE_PROGRAMS, _PREFILL_PROGRAMS = (3, 4, 6, 8, 12), (2, 3, 4, 6)
_PREFILL_REGISTERS = (None, 168)  # the second lets three programs of four warps share a multiprocessor


def attention_tiles(chip: Chip, heads: int) -> Iterator[AttentionTile]:
    """Every chip's own, and some between them."""
    known = (tile for each in CHIPS.values() for tile in each.attention)
    for tile, programs in product((*known, *_MORE_ATTENTION_TILES), _ATTENTION_PROGRAMS):
        if tile.heads <= max(triton.next_power_of_2(heads), _FEW.heads):
            portable = tile if _is_nvidias(chip) else tile._replace(prefetch=False, pinned=False)
            yield portable._replace(programs=programs)


def decode_tiles(chip: Chip) -> Iterator[LogitsTile]:
    for (keys, warps, stages), programs in product(_DECODE_SHAPES, _DECODE_PROGRAMS):
        yield chip.logits._replace(keys=keys, warps=warps, stages=stages, programs=programs)


def prefill_tiles(chip: Chip) -> Iterator[LogitsTile]:
    limits = _PREFILL_REGISTERS if _is_nvidias(chip) else (None,)
    for (keys, warps, stages), programs, registers in product(_PREFILL_SHAPES, _PREFILL_PROGRAMS, limits):
        if registers is None or warps == 4:
            grouped = {"group_stages": stages, "group_programs": programs, "group_registers": registers}
            yield chip.logits._replace(keys=keys, warps=warps, **grouped)  # type: ignore[arg-type]


def _is_nvidias(chip: Chip) -> bool:
    return chip.name.startswith("sm")


class Tryout(Device):
    """Gives every kernel the `candidate` tile, or with None the chip's own.

    Attributes:
        asked: the last kernel that asked for a tile, and the chip's own for it.
        held: while this is a list, launches join it and do not run.
    """

    candidate: Any = None
    asked: tuple[str, Any] | None = None
    held: list[Launch] | None = None

    def tile(self, kernel: str, default: Any) -> Any:
        self.asked = (kernel, default)
        return self.candidate or default

    def run(self, launch: Launch) -> None:
        if self.held is None:
            super().run(launch)
        else:
            self.held.append(launch)
