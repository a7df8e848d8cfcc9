"""The accuracy rules. Every element is compared, and a breach raises `Mismatch`, which names the worst one.

`verify` does it all in one call:

    result = sieveops.sparse_attention(q, cache, indices, scale, batch=batch, return_lse=True)
    compare.verify(sieveops.sparse_attention, result, q, cache, indices, scale, batch=batch, return_lse=True)
"""

from sieveops._conformance.oracles.indexer_logits import LOGIT_MARGIN as LOGIT_MARGIN
from sieveops._conformance.oracles.indexer_logits import logits as logits
from sieveops._conformance.oracles.indexer_topk import picks as picks
from sieveops._conformance.oracles.merge_partials import MERGE_MARGIN as MERGE_MARGIN
from sieveops._conformance.oracles.merge_partials import merged as merged
from sieveops._conformance.oracles.rules import Mismatch as Mismatch
from sieveops._conformance.oracles.rules import exact as exact
from sieveops._conformance.oracles.rules import same_bits as same_bits
from sieveops._conformance.oracles.sparse_attention import ATTENTION_MARGINS as ATTENTION_MARGINS
from sieveops._conformance.oracles.sparse_attention import LSE_ABSOLUTE as LSE_ABSOLUTE
from sieveops._conformance.oracles.sparse_attention import LSE_RELATIVE as LSE_RELATIVE
from sieveops._conformance.oracles.sparse_attention import SCORE_MARGIN as SCORE_MARGIN
from sieveops._conformance.oracles.sparse_attention import attention as attention
from sieveops._conformance.oracles.store import stored as stored
from sieveops._conformance.oracles.transform import TRANSFORM_MARGIN as TRANSFORM_MARGIN
from sieveops._conformance.verification import verifier as verifier
from sieveops._conformance.verification import verify as verify
