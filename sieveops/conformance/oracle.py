"""What every op means, in plain float64 PyTorch. It shares no code with any backend.

Each function takes its op's mathematical arguments. It works on a CUDA device where the tensors are there, and on
the CPU otherwise. `rows=` restricts the costly ones to some query rows, so that they serve at benchmark sizes.
`sieveops.conformance.compare` holds results against what they return.
"""

from sieveops._conformance.oracles.common import Rows as Rows
from sieveops._conformance.oracles.common import reachable as reachable
from sieveops._conformance.oracles.expand_blocks import expand_blocks as expand_blocks
from sieveops._conformance.oracles.gather import gather as gather
from sieveops._conformance.oracles.indexer_logits import Logits as Logits
from sieveops._conformance.oracles.indexer_logits import indexer_logits as indexer_logits
from sieveops._conformance.oracles.indexer_topk import best_of as best_of
from sieveops._conformance.oracles.indexer_topk import indexer_topk as indexer_topk
from sieveops._conformance.oracles.localize import localize as localize
from sieveops._conformance.oracles.merge_partials import merge_partials as merge_partials
from sieveops._conformance.oracles.merge_topk import merge_topk as merge_topk
from sieveops._conformance.oracles.pool import Pooled as Pooled
from sieveops._conformance.oracles.pool import pool as pool
from sieveops._conformance.oracles.quantize_query import quantize_query as quantize_query
from sieveops._conformance.oracles.sparse_attention import Attention as Attention
from sieveops._conformance.oracles.sparse_attention import sparse_attention as sparse_attention
from sieveops._conformance.oracles.store import store as store
from sieveops._conformance.oracles.to_slots import to_slots as to_slots
from sieveops._conformance.oracles.topk import topk as topk
from sieveops._conformance.oracles.transform import transform as transform
from sieveops._conformance.oracles.window_indices import window_indices as window_indices
