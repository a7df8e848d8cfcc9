"""vLLM's description of one forward pass, as the batches that the ops take."""

from dataclasses import dataclass

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.attention.backend import AttentionMetadata, max_decode_query_len

import sieveops as so

# An op plans a call once for each `max_length`, so a bound that grew with every token would be planned in every step.
_LENGTH_STEP = 256
# Sending a row's k picks takes about as long as scoring a few times k keys.
_LEAST_CONTEXT_TO_DIVIDE = 4


@dataclass(slots=True)
class Share:
    """The rows that this tensor-parallel rank picks for. The last ranks' may reach past the step's end."""

    rows: slice
    batch: so.Batch


@dataclass(slots=True)
class Step(AttentionMetadata):
    """It holds only vLLM's own buffers, which vLLM refills before it replays a graph.

    The exception is `share`, which only a step with a prefill has, and no graph holds the attention of such a step.
    """

    ragged: so.Batch
    uniform: so.Batch | None
    num_tokens: int
    share: Share | None

    def batch_for(self, num_rows: int) -> so.Batch:
        """Kernels are faster if they know that all requests have as many rows, but then no row can be padding."""
        return self.uniform if self.uniform is not None and num_rows == self.num_tokens else self.ragged


def make_step(
    config: VllmConfig,
    seq_lens: Tensor,
    table: Tensor,
    bounds: Tensor,
    *,
    num_tokens: int,
    max_query_len: int,
    max_seq_len: int,
) -> Step:
    max_length = -(-max_seq_len // _LENGTH_STEP) * _LENGTH_STEP
    ragged = so.Batch.causal(seq_lens, table, cu_seqlens_q=bounds, max_length=max_length)
    is_uniform = len(seq_lens) * max_query_len == num_tokens
    uniform = so.Batch.causal(seq_lens, table, max_length=max_length) if is_uniform else None
    is_divided = (
        config.parallel_config.tensor_parallel_size > 1
        and config.parallel_config.decode_context_parallel_size == 1
        and config.attention_config.sparse_mla_shard_q
        and num_tokens >= config.attention_config.sparse_mla_shard_q_min_tokens
        and max_query_len > max_decode_query_len(config)
        and max_seq_len > _LEAST_CONTEXT_TO_DIVIDE * config.model_config.hf_text_config.index_topk
    )
    return Step(ragged, uniform, num_tokens, _share_of(ragged, bounds, num_tokens) if is_divided else None)


def _share_of(batch: so.Batch, bounds: Tensor, num_tokens: int) -> Share:
    group = get_tp_group()
    size = -(-num_tokens // group.world_size)
    first, end = group.rank_in_group * size, (group.rank_in_group + 1) * size
    seq_lens = batch.lengths - (bounds[1:] - end).clamp(min=0)  # without the rows of later ranks
    own_bounds = bounds.clamp(first, end) - first
    own = so.Batch.causal(seq_lens, batch.block_table, cu_seqlens_q=own_bounds, max_length=batch.max_length)
    return Share(slice(first, end), own)
