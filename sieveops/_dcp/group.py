"""The collectives, and the checks that keep a wrong `Shard` out of them."""

import torch
import torch.distributed as dist
from torch import Tensor

from sieveops._dcp.shard import Shard


def check_group(shard: Shard, group: "dist.ProcessGroup | None") -> None:
    """Compares the shard with what this process knows of its group. It talks to no other rank."""
    _check_shard(shard)
    if not _is_distributed():
        if shard.world_size != 1:
            raise ValueError(
                f"shard has world_size {shard.world_size}, but there is no process group: "
                "call torch.distributed.init_process_group first"
            )
        return
    rank, size = _place_in(group)
    if (rank, size) != (shard.rank, shard.world_size):
        raise ValueError(
            f"shard is rank {shard.rank} of {shard.world_size}, but this process is rank {rank} of {size} in "
            f"{'the default process group' if group is None else 'group'}"
        )


def verify_group(shard: Shard, *, group: "dist.ProcessGroup | None" = None) -> None:
    """Raises `ValueError` on every rank unless all the shards agree with the group and with each other.

    Every rank must call it. It waits for the others, so it belongs in start-up and not in a step.
    """
    _check_shard(shard)
    if not _is_distributed():
        return check_group(shard, group)
    _, size = _place_in(group)
    shards: list[Shard | None] = [None] * size
    dist.all_gather_object(shards, shard, group=group)
    for rank, each in enumerate(shards):
        if each is None or shards[0] is None or each != Shard(rank, size, shards[0].interleave):
            raise ValueError(
                f"rank {rank} of {size} holds {each}: each shard must have its process's rank, the group's size "
                f"and the interleave of rank 0, which holds {shards[0]}"
            )


def all_gather(sent: Tensor, shard: Shard, group: "dist.ProcessGroup | None") -> Tensor:
    """Every rank's contiguous tensor, as `[world_size, *sent.shape]`."""
    if not _is_distributed():
        return sent[None]
    received = sent.new_empty((shard.world_size, *sent.shape))
    if sent.numel():
        # Newer releases of torch deprecate the older name.
        collective = dist.all_gather_single if hasattr(dist, "all_gather_single") else dist.all_gather_into_tensor
        collective(received.view(-1), sent.view(-1), group=group)
    return received


def all_to_all(sent: Tensor, shard: Shard, group: "dist.ProcessGroup | None") -> Tensor:
    """This rank's equal share of the first axis of every rank's contiguous tensor, as `[world_size, share, ...]`."""
    received = sent
    if _is_distributed() and sent.numel():
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
    return received.view(shard.world_size, sent.shape[0] // shard.world_size, *sent.shape[1:])


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _check_shard(shard: Shard) -> None:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must be a dcp.Shard, got {type(shard).__name__}")


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group does not include this process, which is rank {dist.get_rank()} of the default group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group or None, got {type(group).__name__}")
    return dist.get_rank(group), dist.get_world_size(group)
