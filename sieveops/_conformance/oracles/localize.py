"""The oracle of `localize`."""

from torch import Tensor

from sieveops._conformance.oracles.common import reachable, saturated


def localize(positions: Tensor, rank: int, world_size: int, interleave: int) -> tuple[Tensor, Tensor]:
    positions = saturated(*reachable(positions))
    owned = (positions >= 0) & (positions // interleave % world_size == rank)
    local = positions // (interleave * world_size) * interleave + positions % interleave
    order = (~owned).int().sort(dim=1, stable=True).indices
    return local.where(owned, -1).gather(1, order).int(), owned.sum(1).int()
