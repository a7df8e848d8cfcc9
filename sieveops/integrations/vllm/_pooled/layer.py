"""What the three families' layers have in common."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig

from sieveops.integrations.vllm._pooled.caches import Cache
from sieveops.integrations.vllm._pooled.forward_pass import Pass, current_pass
from sieveops.integrations.vllm._pooled.picker import Picker


class PooledLayer:
    """Mixed into vLLM's modules, which build and load the weights.

    A layer has two parts. `prepare` treats each row alone, so any graph may hold it. `finish` depends on the batch's
    shape, so a piecewise graph calls it again in each replay.
    """

    vllm_config: VllmConfig
    backend_cls: type  # of its caches
    tokens: Cache
    picker: Picker | None
    query_heads: int
    kind: Hashable  # layers of one kind make the same calls

    @property
    def picks(self) -> Tensor:
        """vLLM's buffer, through which a layer also hands its picks on to later ones."""
        raise NotImplementedError

    def prepare(self, now: Pass, positions: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        """Stores each token's rows. Returns the queries, and any index queries and their weights."""
        raise NotImplementedError

    def pick(self, now: Pass, positions: Tensor, q: Tensor, weights: Tensor) -> None:
        raise NotImplementedError

    def close_pools(self, now: Pass) -> None:
        """Stores the pools that this pass finishes."""
        raise NotImplementedError

    def attention(self, now: Pass, positions: Tensor, q: Tensor) -> partial[Any]:
        raise NotImplementedError

    def finish(self, now: Pass, positions: Tensor, q: Tensor, index_q: Tensor | None, weights: Any, out: Any) -> None:
        self.close_pools(now)
        if index_q is not None:
            self.pick(now, positions, index_q, weights)
        self.attention(now, positions, q)(out=out)

    def attend(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, index_q, weights = self.prepare(current_pass(self.vllm_config, positions), positions, hidden_states)
        out = q.new_empty(q.shape)
        self._finish_now(positions, q, index_q, weights, out)
        return out

    @eager_break_during_capture
    def _finish_now(self, positions: Tensor, *tensors: Any) -> None:
        self.finish(current_pass(self.vllm_config, positions), positions, *tensors)
