"""Each chip's limits and tile sizes, as data."""

from typing import NamedTuple


class LogitsTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs: int  # how many to launch for each multiprocessor
    group_heads: int = 256  # of all the rows that share a tile of keys, in 8 bits; half as many in 16


class AttentionTile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # how many fit a multiprocessor at once
    keys_first: bool = False  # whether keys and value columns, not heads, are the rows of the matrix products
    prefetch: bool = False
    pinned: bool = False


class AttentionTiles(NamedTuple):
    few_heads: AttentionTile
    many_heads: AttentionTile


class GeneralTile(NamedTuple):
    """For the fp32 kernels that take any shape and alignment."""

    keys: int = 16
    columns: int = 64  # of a row, in one step of a score
    value_columns: int = 256


class Chip(NamedTuple):
    """`quantized` tiles serve caches that are decoded in registers, and `plain` ones those that already hold q's type."""

    name: str
    shared_bytes: int  # the most that one program may take
    has_e4m3: bool
    logits: LogitsTile
    quantized: AttentionTiles
    plain: AttentionTiles
    general: GeneralTile = GeneralTile()
    fp32_precision: str = "tf32x3"
    topk_warps: int = 16


_SMALL = AttentionTiles(AttentionTile(16, 32, 4, 1, 1), AttentionTile(32, 32, 8, 1, 1))
_LARGE = AttentionTiles(AttentionTile(16, 32, 4, 2, 2), AttentionTile(64, 64, 8, 1, 1))
_AMD = AttentionTiles(AttentionTile(16, 16, 4, 1, 2), AttentionTile(16, 16, 4, 1, 2))
_WHOLE = AttentionTiles(AttentionTile(16, 256, 4, 1, 1), AttentionTile(64, 256, 4, 1, 1))

_SM89 = Chip("sm89", 101_376, True, LogitsTile(128, 4, 3, 16), _SMALL, _SMALL)
_GFX942 = Chip("gfx942", 65_536, False, LogitsTile(128, 4, 2, 16), _AMD, _AMD, fp32_precision="ieee", topk_warps=8)

CHIPS = {
    chip.name: chip
    for chip in (
        _SM89._replace(name="sm80", shared_bytes=166_912, has_e4m3=False),
        _SM89,
        Chip("sm90", 232_448, True, LogitsTile(128, 4, 3, 16), _LARGE, _LARGE),
        Chip("sm100", 232_448, True, LogitsTile(128, 4, 3, 16), _LARGE, _LARGE),
        _SM89._replace(name="sm120"),
        _GFX942,
        _GFX942._replace(name="gfx950", shared_bytes=163_840, has_e4m3=True),
    )
}

# The interpreter pays for each operation, not for each element.
INTERPRETER = Chip("interpreter", 0, False, LogitsTile(1024, 4, 1, 1), _WHOLE, _WHOLE, GeneralTile(256, 512, 512))

OLDEST_CAPABILITY = 80


def chip_for(name: str) -> Chip:
    """A GPU's entry. One that is not listed gets its nearest relative that asks for no more than it has."""
    if name in CHIPS:
        return CHIPS[name]
    if not name.startswith("sm"):
        return _GFX942
    capability = int(name[2:])
    if capability < 89:
        return _SM89._replace(name=name, has_e4m3=False)
    return CHIPS["sm100" if capability // 10 in (10, 11) else "sm120"]
