"""Who runs an op: the interface that backends implement, and their registry."""

from sieveops._dispatch.calls import (
    GatherCall,
    IndexerLogitsCall,
    IndexerTopkCall,
    LocalizeCall,
    MergePartialsCall,
    MergeTopkCall,
    QuantizeQueryCall,
    SparseAttentionCall,
    StoreCall,
    TopkCall,
    ToSlotsCall,
    WindowIndicesCall,
)
from sieveops._dispatch.explanation import Candidate, Explanation
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Backend, CacheTraits, Combination, Support
from sieveops._dispatch.registry import backends, hookimpl, register_plugin, unregister_plugin

__all__ = [
    "Backend",
    "CacheTraits",
    "Candidate",
    "Combination",
    "Explanation",
    "GatherCall",
    "Hardware",
    "IndexerLogitsCall",
    "IndexerTopkCall",
    "LocalizeCall",
    "MergePartialsCall",
    "MergeTopkCall",
    "QuantizeQueryCall",
    "SparseAttentionCall",
    "StoreCall",
    "Support",
    "ToSlotsCall",
    "TopkCall",
    "WindowIndicesCall",
    "backends",
    "hookimpl",
    "register_plugin",
    "unregister_plugin",
]
