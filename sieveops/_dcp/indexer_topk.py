"""`dcp.indexer_topk`: every rank offers its best k, and all pick the same k of them."""

import torch
import torch.distributed as dist
from torch import Tensor

from sieveops import ops
from sieveops._data import checks as check
from sieveops._data.batch import Batch, check_batch
from sieveops._data.cache import PagedCache
from sieveops._dcp.group import all_gather, check_group
from sieveops._dcp.shard import Shard
from sieveops._ops.indexer_logits import QUERY_DTYPES
from sieveops._ops.shard_candidates import shard_candidates


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    shard: Shard,
    *,
    group: "dist.ProcessGroup | None" = None,
    max_workspace_bytes: int = 256 << 20,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The global positions `[T, k]` that `sieveops.indexer_topk` gives on one device, on every rank, ties included.

    It takes one all-gather of 8 k bytes a row.

    Args:
        q, weights: the same on every rank.
        cache: this rank's index keys, at their local positions.
        batch: global lengths and `max_length`, with this rank's block table.
    """
    check_group(shard, group)
    rows = check.tensor("q", q, "THD", QUERY_DTYPES)[0]
    check_batch("batch", batch, rows, q.device)
    if out is not None:
        check.output(out, (rows, check.integer("k", k, 0)), torch.int32, q.device)
    sent = offer_candidates(q, weights, cache, batch, k, shard, max_workspace_bytes, backend)
    return pick_candidates(all_gather(sent, shard, group), out, backend)


def offer_candidates(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    shard: Shard,
    max_workspace_bytes: int = 256 << 20,
    backend: str | None = None,
) -> Tensor:
    """This rank's best k as int32 `[2, T, k]`: their global positions, then the bits of their scores.

    Local order is global order, so a tie lost here would be lost on one device too.
    """
    rows = q.shape[0]
    local = shard.local_batch(batch, rows, backend=backend)
    positions, scores = ops.indexer_topk(
        q, weights, cache, local, k, return_scores=True, max_workspace_bytes=max_workspace_bytes, backend=backend
    )
    return shard_candidates(positions, scores, batch, shard.rank, shard.world_size, shard.interleave, backend=backend)


def pick_candidates(offers: Tensor, out: Tensor | None = None, backend: str | None = None) -> Tensor:
    """The best k of all ranks' offers `[world_size, 2, T, k]`."""
    positions, scores = offers.unbind(1)
    return ops.merge_topk(positions, scores.view(torch.float32), offers.shape[3], out=out, backend=backend)[0]
