"""Exact selection for Hopper and later: `topk` and the second half of `indexer_topk`."""

from sieveops.backends.cuda.backend import OpModule
from sieveops.backends.cuda.topk import rows
from sieveops.backends.cuda.topk.rows import prepare_seen, select_seen

__all__ = ["TOPK_OPS", "prepare_seen", "select_seen"]

TOPK_OPS: dict[str, OpModule] = {"topk": rows}
