"""Context-parallel decode: caches sharded by token over the ranks of a `torch.distributed` group."""

from sieveops.dcp._gather import gather
from sieveops.dcp._group import verify_group
from sieveops.dcp._indexer_topk import indexer_topk
from sieveops.dcp._shard import Shard
from sieveops.dcp._sizing import CacheSpec, bytes_per_token
from sieveops.dcp._sparse_attention import sparse_attention

__all__ = ["CacheSpec", "Shard", "bytes_per_token", "gather", "indexer_topk", "sparse_attention", "verify_group"]
