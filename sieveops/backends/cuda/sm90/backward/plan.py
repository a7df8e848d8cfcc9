"""Cuts a backward call into groups, parts and runs. problem.cuh explains the words."""

from dataclasses import dataclass
from functools import cached_property

from sieveops.backends.cuda.sm90.backward.kernels import SLICE_DIMS

MOST_HEADS = 256  # of a group, and so of a row
MOST_PICKS = 1 << 15  # likewise; slots and columns are counted in 16 bits

_TILE, _SPAN, _PIECE_HEADS, _TASK_HEADS = 64, 16, 16, 32
_SCRATCH_BYTES = 280 << 20  # at 2048 picks, a group for each of an H100's 132 SMs
_WINDOW_WORDS = 1 << 14


@dataclass(frozen=True)
class Plan:
    rows: int
    heads: int
    dim: int
    width: int
    num_keys: int
    deterministic: bool
    sms: int

    @cached_property
    def row_shift(self) -> int:
        fitting = min(MOST_HEADS // max(self.heads, _PIECE_HEADS), MOST_PICKS // max(self.width, 1))
        return fitting.bit_length() - 1

    @cached_property
    def columns(self) -> int:
        return _whole_tiles(self.width)

    @cached_property
    def slots(self) -> int:
        return _whole_tiles(min(self.width << self.row_shift, self.num_keys))

    @property
    def slices(self) -> int:
        return self.dim // SLICE_DIMS[self.dim]

    @property
    def teams(self) -> int:
        """A team is a block of `key_gradients` for each slice of the channels."""
        return max(self.sms // self.slices, 1)

    @cached_property
    def group_words(self) -> dict[str, int]:
        """What a group takes of each part of the scratch, in multiples of 16 bytes."""
        rows = 1 << self.row_shift
        words = {
            "factors": MOST_HEADS * self.columns,
            "row_keys": rows * self.columns,
            "repeats": rows * self.columns,
            "row_tiles": rows,
            "union_keys": self.slots,
            "places": rows * self.slots // _SPAN,
            "bounds": self.parts + 1,
        }
        return {name: -(-count // 4) * 4 for name, count in words.items()}

    @cached_property
    def run_groups(self) -> int:
        """With a whole number of groups each, the teams pass through the keys in step."""
        fitting = max(_SCRATCH_BYTES // (4 * sum(self.group_words.values())), 1)
        groups = self.groups(self.rows)
        return groups if groups <= fitting else fitting // self.teams * self.teams or fitting

    def groups(self, rows: int) -> int:
        return -(-rows >> self.row_shift)

    @property
    def parts(self) -> int:
        """In a fixed order, each team owns a part of the keys."""
        return self.teams if self.deterministic else 1

    @cached_property
    def key_grid(self) -> tuple[int, int, int]:
        return self.slices, 1 if self.deterministic else self.teams, self.parts

    @property
    def part_words(self) -> int:
        return max(-(-self.num_keys // (32 * self.parts)), 1)

    @property
    def window_words(self) -> int:
        return min(self.parts * self.part_words, _WINDOW_WORDS)

    @cached_property
    def column_shared_bytes(self) -> int:
        """The masks and the window, each with its ranks."""
        return 6 * (((self.slots // 32 + 1) << self.row_shift) + 1 + self.window_words)

    def query_blocks(self, rows: int) -> int:
        return min(rows * -(-self.heads // _TASK_HEADS), self.sms)


def _whole_tiles(count: int) -> int:
    return max(-(-count // _TILE), 1) * _TILE
