"""The kernel in which a warp sums a slice of 128 values: its variants and launches."""

from collections.abc import Iterator
from typing import NamedTuple

from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.sm90.attention.key_layout import KeyLayout
from sieveops.backends.cuda.sm90.attention.plan import Plan, Shape, kernel_spec, resident_clusters

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_SLICE_DIM, _TILE = 128, 32
_BYTES_A_MICROSECOND = 23e3  # for each SM, while all of them gather from memory


class _Block(NamedTuple):
    heads: int
    teams: int
    shared_bytes: int
    turn_microseconds: float  # in which each team takes a tile
    ends_microseconds: float  # of a row


# By the values' width, with the fewest heads first. An SM holds two blocks of narrow keys, so that one row's ends
# overlap another's turns.
_BLOCKS = {
    128: (_Block(16, 4, 113 << 10, 0.7, 2.5), _Block(32, 4, 113 << 10, 1.2, 3.0)),
    1024: (_Block(16, 1, 227 << 10, 1.7, 5.0),),
}


def variants(keys: KeyLayout) -> Iterator[KernelSpec]:
    return (_spec(keys, block) for block in _BLOCKS[keys.value_dim])


def plans(shape: Shape) -> Iterator[Plan]:
    keys, sms = shape.keys, shape.partition.sms
    gather = shape.rows * shape.columns * 2 * keys.key_dim / (_BYTES_A_MICROSECOND * sms)
    for block in _BLOCKS[keys.value_dim]:
        spec, head_groups = _spec(keys, block), -(-shape.heads // block.heads)
        clusters, threads = shape.rows * head_groups, 32 * block.teams * keys.value_dim // _SLICE_DIM
        for splits in SPLITS:
            if resident := resident_clusters(spec, threads, block.shared_bytes, splits, shape.partition):
                blocks, turns = clusters * splits, -(-shape.columns // (block.teams * _TILE * splits))
                blocks_an_sm = max(blocks / sms, -(-clusters // resident))
                work = max(turns * block.turn_microseconds * blocks_an_sm, gather)
                time = 4.0 + work + block.ends_microseconds * blocks / sms
                yield Plan(time, spec, blocks, threads, block.shared_bytes, head_groups, splits)
        if head_groups == 1:
            return


def invariant_plan(shape: Shape) -> Plan:
    """A launch in which a row's bits do not depend on the number of rows."""
    return min((plan for plan in plans(shape) if plan.splits == 2), key=lambda plan: plan.head_groups)


def _spec(keys: KeyLayout, block: _Block) -> KernelSpec:
    spec, pieces = kernel_spec("slices", keys, block.shared_bytes, "HMMA"), block.heads * keys.value_dim // _SLICE_DIM
    inbox_parts = max(-(-pieces // splits) * splits for splits in SPLITS)
    sizes = (("BLOCK_HEADS", block.heads), ("TEAMS", block.teams), ("INBOX_PARTS", inbox_parts))
    return spec._replace(defines=(*spec.defines, *sizes))
