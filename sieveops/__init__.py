"""Sparse attention operators with one meaning on every chip."""

from sieveops import _ascend_setup, dcp, speculative  # noqa: F401
from sieveops import backends as _builtin
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._dispatch.interface import UnsupportedError
from sieveops._dispatch.overrides import use_backend
from sieveops._dispatch.selection import reload_env
from sieveops._preferred import preferred_formats
from sieveops._version import __version__
from sieveops.dispatch import register_plugin as _register_plugin
from sieveops.ops import (
    explain,
    gather,
    indexer_logits,
    indexer_topk,
    merge_partials,
    merge_topk,
    quantize_query,
    sparse_attention,
    store,
    to_slots,
    topk,
    window_indices,
)

for _plugin in _builtin.PLUGINS:
    _register_plugin(_plugin)

__all__ = [
    "Batch",
    "PagedCache",
    "UnsupportedError",
    "__version__",
    "dcp",
    "explain",
    "gather",
    "indexer_logits",
    "indexer_topk",
    "merge_partials",
    "merge_topk",
    "preferred_formats",
    "quantize_query",
    "reload_env",
    "sparse_attention",
    "speculative",
    "store",
    "to_slots",
    "topk",
    "use_backend",
    "window_indices",
]
