"""Each chip's limits and tile sizes, as data."""

from typing import NamedTuple, TypeVar


class LogitsTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs: int  # how many to launch for each multiprocessor
    group_heads: int = 256  # of all the rows that share a tile of keys, in 8 bits; half as many in 16
    group_programs: int = 6  # `programs`, when rows share tiles: each loads several queries
    group_stages: int = 2
    group_registers: int | None = None  # the most that a thread may then take; NVIDIA only


class AttentionTile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # how many fit a multiprocessor at once
    keys_first: bool = False  # whether keys and value columns, not heads, are the rows of the matrix products
    prefetch: bool = False  # whether to ask L2 for the next keys; NVIDIA only
    pinned: bool = False  # whether to stop Triton from decoding keys once for each product; NVIDIA only
    ahead: bool = False  # whether quantised keys are loaded a tile early, in place of `prefetch`
    late_sum: bool = False  # whether the softmax's sum stays in each thread until the last tile


AnyTile = TypeVar("AnyTile", LogitsTile, AttentionTile)


class AttentionTiles(NamedTuple):
    few_heads: AttentionTile
    many_heads: AttentionTile


class GeneralTile(NamedTuple):
    """For the fp32 kernels that take any shape and alignment."""

    keys: int = 16
    columns: int = 64  # of a row, in one step of a score
    value_columns: int = 256


class Chip(NamedTuple):
    name: str
    shared_bytes: int  # the most that one program may take
    has_e4m3: bool
    logits: LogitsTile
    attention: AttentionTiles
    general: GeneralTile = GeneralTile()
    fp32_precision: str = "tf32x3"
    topk_warps: int = 16


def _only(tile: AttentionTile) -> AttentionTiles:
    return AttentionTiles(tile, tile)


_FEW_HEADS = AttentionTile(heads=16, keys=32, warps=4, stages=3, programs=2, pinned=True)
_MANY_HEADS = AttentionTile(heads=64, keys=64, warps=8, stages=1, programs=1, prefetch=True)
_LOGITS = LogitsTile(keys=128, warps=4, stages=2, programs=8)

_MEDIUM = AttentionTiles(_FEW_HEADS._replace(stages=1, prefetch=True), _MANY_HEADS._replace(keys=32, pinned=True))
_SM80 = Chip("sm80", 166_912, False, _LOGITS, _MEDIUM)
_SMALL = _only(_FEW_HEADS._replace(programs=1))
_SM89 = Chip("sm89", 101_376, True, _LOGITS, _SMALL)
_LARGE = AttentionTiles(_FEW_HEADS, _MANY_HEADS)
_SM100 = Chip("sm100", 232_448, True, _LOGITS, _LARGE)
_SM90 = _SM100._replace(
    name="sm90",
    logits=_LOGITS._replace(group_programs=3, group_stages=3, group_registers=168),
    attention=AttentionTiles(_FEW_HEADS._replace(late_sum=True), _MANY_HEADS._replace(ahead=True)),
)
_AMD = _only(AttentionTile(heads=16, keys=32, warps=4, stages=1, programs=1))
_GFX942 = Chip("gfx942", 65_536, False, _LOGITS, _AMD, fp32_precision="ieee", topk_warps=8)

CHIPS = {
    chip.name: chip
    for chip in (
        _SM80,
        _SM89,
        _SM90,
        _SM100,
        _SM89._replace(name="sm120"),
        _GFX942,
        _GFX942._replace(name="gfx950", shared_bytes=163_840, has_e4m3=True),
    )
}

# The interpreter pays for each operation, not for each element.
_WHOLE = AttentionTiles(AttentionTile(16, 256, 4, 1, 1), AttentionTile(64, 256, 4, 1, 1))
INTERPRETER = Chip("interpreter", 0, False, LogitsTile(1024, 4, 1, 1), _WHOLE, GeneralTile(256, 512, 512))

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
