"""Sparse attention operators with one meaning on every chip."""

from sieveops import _ascend_setup, dcp, ops, speculative, train  # noqa: F401
from sieveops import backends as _builtin
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.transforms import Norm, Rotary
from sieveops._dispatch.interface import UnsupportedError
from sieveops._dispatch.overrides import use_backend
from sieveops._dispatch.selection import reload_env
from sieveops._ops import catalog as _catalog  # noqa: F401
from sieveops._ops.expand_blocks import expand_blocks
from sieveops._ops.explain import explain
from sieveops._ops.gather import gather
from sieveops._ops.indexer_logits import indexer_logits
from sieveops._ops.indexer_topk import indexer_topk
from sieveops._ops.merge_partials import merge_partials
from sieveops._ops.merge_topk import merge_topk
from sieveops._ops.pool import pool
from sieveops._ops.quantize_query import quantize_query
from sieveops._ops.sparse_attention import sparse_attention
from sieveops._ops.store import store
from sieveops._ops.to_slots import to_slots
from sieveops._ops.topk import topk
from sieveops._ops.transform import transform
from sieveops._ops.window_indices import window_indices
from sieveops._preferred import preferred_formats
from sieveops._version import __version__
from sieveops.dispatch import register_plugin as _register_plugin

for _plugin in _builtin.PLUGINS:
    _register_plugin(_plugin)

__all__ = [
    "Batch",
    "Norm",
    "PagedCache",
    "Rotary",
    "UnsupportedError",
    "__version__",
    "dcp",
    "expand_blocks",
    "explain",
    "gather",
    "indexer_logits",
    "indexer_topk",
    "merge_partials",
    "merge_topk",
    "pool",
    "preferred_formats",
    "quantize_query",
    "reload_env",
    "sparse_attention",
    "speculative",
    "store",
    "to_slots",
    "topk",
    "train",
    "transform",
    "use_backend",
    "window_indices",
]
