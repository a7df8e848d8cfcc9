"""Context-parallel decode: caches sharded by token over the ranks of a `torch.distributed` group."""

from sieveops._dcp.gather import gather
from sieveops._dcp.group import verify_group
from sieveops._dcp.indexer_topk import indexer_topk
from sieveops._dcp.shard import Shard
from sieveops._dcp.sizing import CacheSpec, bytes_per_token
from sieveops._dcp.sparse_attention import sparse_attention

__all__ = ["CacheSpec", "Shard", "bytes_per_token", "gather", "indexer_topk", "sparse_attention", "verify_group"]
