"""The ops that train the indexer, which work at a row's picks alone."""

from functools import partial

from sieveops.backends.cuda.portable.kernel import PortableOp
from sieveops.backends.cuda.sm90.picks import scores_backward, sum_heads
from sieveops.backends.cuda.sm90.picks.picked import DTYPES, objections_to

_indexer_objections = partial(objections_to, most_heads=64, most_dim=128)

PICK_OPS = {
    "attention_target": PortableOp(
        sum_heads.attention_target,
        tuple(sum_heads.variants(is_target=True)),
        partial(objections_to, most_heads=128, most_dim=576),
    ),
    "indexer_scores": PortableOp(
        sum_heads.indexer_scores, tuple(sum_heads.variants(is_target=False)), _indexer_objections
    ),
    "indexer_scores_backward": PortableOp(
        scores_backward.run, tuple(map(scores_backward.spec, DTYPES)), _indexer_objections, ("deterministic",)
    ),
}
