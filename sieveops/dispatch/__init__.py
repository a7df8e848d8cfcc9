"""Who runs an op: the interface that backends implement, and their registry."""

from sieveops.dispatch._calls import (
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
from sieveops.dispatch._explanation import Candidate, Explanation
from sieveops.dispatch._hardware import Hardware
from sieveops.dispatch._interface import Backend, CacheTraits, Combination, Support
from sieveops.dispatch._registry import backends, hookimpl, register_plugin, unregister_plugin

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
