"""Where tokens lie under context parallelism: position p is on rank `(p // interleave) % world_size`, in order."""

from typing import Protocol

import torch
from torch import Tensor

from sieveops._data import checks as check


class Placement(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def interleave(self) -> int: ...


def checked_placement(place: Placement) -> tuple[int, int, int]:
    """The rank, world size and interleave as ints. One round of all ranks must fit int32."""
    world_size = check.integer("world_size", place.world_size, 1)
    rank = check.integer("rank", place.rank, 0, world_size - 1)
    return rank, world_size, check.integer("interleave", place.interleave, 1, check.INT32_MAX // world_size)


def local_length(place: Placement, length: int) -> int:
    period = place.world_size * place.interleave
    rounds, rest = length // period, length % period
    return rounds * place.interleave + min(max(rest - place.rank * place.interleave, 0), place.interleave)


def local_lengths(place: Placement, lengths: Tensor) -> Tensor:
    """Of int32 lengths that are not negative."""
    period = place.world_size * place.interleave
    in_last_round = (lengths % period - place.rank * place.interleave).clamp(0, place.interleave)
    return lengths // period * place.interleave + in_last_round


def global_positions(place: Placement, local: Tensor) -> Tensor:
    """Of int32 local positions, and -1 where one is negative or its result would not fit int32."""
    step = place.interleave
    positions = local // step * (place.world_size * step) + place.rank * step + local % step
    return torch.where((local >= 0) & (local < local_length(place, check.INT32_MAX)), positions, -1)
