"""What each op means: its signature, checks and shape function. Import the ops from `sieveops` itself."""

from sieveops.ops._explain import explain as explain
from sieveops.ops._gather import gather as gather
from sieveops.ops._indexer_logits import indexer_logits as indexer_logits
from sieveops.ops._indexer_topk import indexer_topk as indexer_topk
from sieveops.ops._localize import localize as localize
from sieveops.ops._merge_partials import merge_partials as merge_partials
from sieveops.ops._merge_topk import merge_topk as merge_topk
from sieveops.ops._quantize_query import quantize_query as quantize_query
from sieveops.ops._sparse_attention import sparse_attention as sparse_attention
from sieveops.ops._store import store as store
from sieveops.ops._to_slots import to_slots as to_slots
from sieveops.ops._topk import topk as topk
from sieveops.ops._window_indices import window_indices as window_indices
