"""Exact selection for Hopper and later: `topk` and the second half of `indexer_topk`."""

from sieveops.backends.cuda._backend import OpModule
from sieveops.backends.cuda.topk import _rows
from sieveops.backends.cuda.topk._rows import prepare_seen, select_seen

__all__ = ["TOPK_OPS", "prepare_seen", "select_seen"]

TOPK_OPS: dict[str, OpModule] = {"topk": _rows}
