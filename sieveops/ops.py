"""The ops of the first release under their first path. Import ops from `sieveops` itself."""

from sieveops._ops.explain import explain as explain
from sieveops._ops.gather import gather as gather
from sieveops._ops.indexer_logits import indexer_logits as indexer_logits
from sieveops._ops.indexer_topk import indexer_topk as indexer_topk
from sieveops._ops.localize import localize as localize
from sieveops._ops.merge_partials import merge_partials as merge_partials
from sieveops._ops.merge_topk import merge_topk as merge_topk
from sieveops._ops.quantize_query import quantize_query as quantize_query
from sieveops._ops.sparse_attention import sparse_attention as sparse_attention
from sieveops._ops.store import store as store
from sieveops._ops.to_slots import to_slots as to_slots
from sieveops._ops.topk import topk as topk
from sieveops._ops.window_indices import window_indices as window_indices
