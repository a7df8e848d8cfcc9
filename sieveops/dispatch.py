"""What a plugin needs: the interface that backends implement, the ops' call records, and the registry."""

from sieveops._dispatch.explanation import Candidate, Explanation
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Backend, CacheTraits, Combination, Support
from sieveops._dispatch.registry import backends, hookimpl, register_plugin, unregister_plugin
from sieveops._ops.expand_blocks import ExpandBlocksCall
from sieveops._ops.gather import GatherCall
from sieveops._ops.indexer_logits import IndexerLogitsCall
from sieveops._ops.indexer_topk import IndexerTopkCall
from sieveops._ops.localize import LocalizeCall
from sieveops._ops.merge_partials import MergePartialsCall
from sieveops._ops.merge_topk import MergeTopkCall
from sieveops._ops.pool import PoolCall
from sieveops._ops.quantize_query import QuantizeQueryCall
from sieveops._ops.sparse_attention import SparseAttentionCall
from sieveops._ops.store import StoreCall
from sieveops._ops.to_slots import ToSlotsCall
from sieveops._ops.topk import TopkCall
from sieveops._ops.transform import TransformCall
from sieveops._ops.window_indices import WindowIndicesCall

__all__ = [
    "Backend",
    "CacheTraits",
    "Candidate",
    "Combination",
    "ExpandBlocksCall",
    "Explanation",
    "GatherCall",
    "Hardware",
    "IndexerLogitsCall",
    "IndexerTopkCall",
    "LocalizeCall",
    "MergePartialsCall",
    "MergeTopkCall",
    "PoolCall",
    "QuantizeQueryCall",
    "SparseAttentionCall",
    "StoreCall",
    "Support",
    "ToSlotsCall",
    "TopkCall",
    "TransformCall",
    "WindowIndicesCall",
    "backends",
    "hookimpl",
    "register_plugin",
    "unregister_plugin",
]
