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
from sieveops._ops.indexer_topk import INDEXER_TOPK, IndexerTopkCall
from sieveops._ops.shard_candidates import shard_candidates
from sieveops._ops.shard_lengths import shard_lengths
from sieveops._ops.topk import check_kept


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    cache: PagedCache,
    batch: Batch,
    k: int,
    shard: Shard,
    *,
    group: "dist.ProcessGroup | None" = None,
    keep_first: int = 0,
    keep_last: int = 0,
    top_blocks: int | None = None,
    within: Tensor | None = None,
    block_size: int = 8,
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
        keep_first, keep_last: count global positions.
        top_blocks, within, block_size: are not served. Giving either of the first two raises `ValueError`.
    """
    check_group(shard, group)
    for name, value in (("top_blocks", top_blocks), ("within", within)):
        if value is not None:
            raise ValueError(
                f"{name} is not served under context parallelism, where a block may span ranks: "
                "keep the index cache whole on each rank, and call sieveops.indexer_topk"
            )
    k = check.integer("k", k, 0)
    kept = check_kept(k, keep_first, keep_last)
    rows = check.tensor("q", q, "THD", QUERY_DTYPES)[0]
    check_batch("batch", batch, rows, q.device)
    if out is not None:
        check.output(out, (rows, k), torch.int32, q.device)
    sent = offer_candidates(q, weights, cache, batch, k, shard, max_workspace_bytes, backend, *kept)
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
    keep_first: int = 0,
    keep_last: int = 0,
) -> Tensor:
    """This rank's best k as int32 `[2, T, k]`: their global positions, then the bits of their scores.

    Local order is global order, so a tie lost here would be lost on one device too.
    """
    rows, place, keep_from = q.shape[0], (shard.rank, shard.world_size, shard.interleave), None
    if keep_last:
        # How many of a row's last positions this rank owns depends on the row's length.
        before_kept = Batch(shard_lengths(batch, rows, 0, 1, 1, backend=backend) - keep_last)
        keep_from = shard_lengths(before_kept, rows, *place, backend=backend)
    call = IndexerTopkCall(
        q=q,
        weights=weights,
        cache=cache,
        batch=shard.local_batch(batch, rows, backend=backend),
        k=k,
        keep_first=shard.local_length(keep_first),
        keep_from=keep_from,
        return_scores=True,
        max_workspace_bytes=max_workspace_bytes,
    )
    INDEXER_TOPK(call, backend)
    assert call.out_scores is not None
    return shard_candidates(call.out, call.out_scores, batch, *place, backend=backend)


def pick_candidates(offers: Tensor, out: Tensor | None = None, backend: str | None = None) -> Tensor:
    """The best k of all ranks' offers `[world_size, 2, T, k]`."""
    positions, scores = offers.unbind(1)
    return ops.merge_topk(positions, scores.view(torch.float32), offers.shape[3], out=out, backend=backend)[0]
