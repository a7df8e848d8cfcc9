"""What the training ops' oracles share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._conformance.oracles.common import chunks_of
from sieveops._conformance.oracles.rules import beside, rounding, within

DOT_MARGIN = 2**-18  # of sum |q k|
SUM_MARGIN = 1e-4  # of the sum of the terms' magnitudes


class Bounded(NamedTuple):
    """The true values, and how far a result may lie from each before it is rounded to its type."""

    values: Tensor
    margins: Tensor


class Picks(NamedTuple):
    """A run of rows in float64. Keys are zeros unless `valid [rows, 1, K]`. `errors` bound those of the `dots`."""

    rows: slice
    slots: Tensor  # S where ignored
    valid: Tensor
    q: Tensor
    keys: Tensor
    dots: Tensor
    errors: Tensor


def runs_of_picks(q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor | None = None) -> Iterator[Picks]:
    valid = (indices >= 0) & (indices < len(keys))
    if counts is not None:
        valid = valid & (torch.arange(indices.shape[1], device=q.device) < counts[:, None])
    slots, table = indices.long().where(valid, len(keys)), torch.nn.functional.pad(keys.double(), (0, 0, 0, 1))
    for rows in chunks_of(len(q), indices.shape[1] * max(q.shape[1:]), q.device):
        queries, picked = q[rows].double(), table[slots[rows]]
        errors = DOT_MARGIN * (queries.abs() @ picked.abs().mT)
        yield Picks(rows, slots[rows], valid[rows, None], queries, picked, queries @ picked.mT, errors)


def as_operand(values: Tensor, margins: Tensor, used: Tensor, dtype: torch.dtype) -> Bounded:
    """A factor that a backend may round to q's dtype before it multiplies by it. It is 0 unless `used`."""
    slack = margins + SUM_MARGIN * values.abs()
    return Bounded(values.where(used, 0), (slack + rounding(values.abs() + slack, dtype)).where(used, 0))


def times(factor: Bounded, matrix: Tensor, *, transposed: bool = False) -> Bounded:
    values, margins = (each.mT if transposed else each for each in factor)
    return Bounded(values @ matrix, margins @ matrix.abs())


def joined(parts: Sequence[Bounded]) -> Bounded:
    return Bounded(*(torch.cat(each) for each in zip(*parts, strict=True)))


class KeyGradients:
    def __init__(self, keys: Tensor) -> None:
        self._sums = keys.new_zeros((2, len(keys) + 1, keys.shape[1]), dtype=torch.float64)

    def add(self, picks: Picks, gradients: Bounded) -> None:
        """To the keys' leading channels."""
        for total, part in zip(self._sums, gradients, strict=True):
            total[:, : part.shape[2]].index_add_(0, picks.slots.flatten(), part.flatten(0, 1))

    def total(self) -> Bounded:
        return Bounded(*self._sums[:, :-1])


def hold(got: Tensor, want: Bounded, name: str, dtype: torch.dtype = torch.float32) -> float:
    bound = want.margins + rounding(want.values.abs() + want.margins, dtype)
    return within(beside(got, want.values, name, dtype).double(), want.values, bound, name)
