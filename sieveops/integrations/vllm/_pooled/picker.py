"""An indexer over pooled keys."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group

import sieveops as so
from sieveops.integrations.vllm._layer import FLOAT_FORMATS
from sieveops.integrations.vllm._pooled.caches import Cache
from sieveops.integrations.vllm._pooled.forward_pass import Pass, pooled


@dataclass(frozen=True)
class Picker:
    keys: Cache
    heads: int
    k: int
    hadamard: bool = False
    top_blocks: int | None = None  # it finds so many candidates for later layers
    uses_candidates: bool = False
    block_size: int = 8

    def queries(self, q: Tensor, weights: Tensor, rotary: so.Rotary | None = None) -> tuple[Tensor, Tensor]:
        """From `q [T, heads * dim]`. The model's constant factors on the scores change no pick, and are left out."""
        q, format = q.unflatten(1, (self.heads, -1)), self.keys.format
        if format in FLOAT_FORMATS.values():
            return so.transform(q, rotary=rotary, hadamard=self.hadamard), weights.float()
        return so.quantize_query(q, weights, rotary=rotary, hadamard=self.hadamard, fp4=format == "fp4_index")

    def store(self, now: Pass, keys: Tensor, slots: Tensor, **steps: Any) -> None:
        so.store(now[self.keys].cache, keys, slots, hadamard=self.hadamard, **steps)

    def call(self, now: Pass, q: Tensor, weights: Tensor, batch: so.Batch) -> partial[Any]:
        within = now.candidates if self.uses_candidates else None
        blocks: dict[str, Any] = {"top_blocks": self.top_blocks, "within": within, "block_size": self.block_size}
        return partial(so.indexer_topk, q, weights, now[self.keys].cache, batch, self.k, **blocks)

    def pick(self, now: Pass, q: Tensor, weights: Tensor, out: Tensor) -> None:
        step = now[self.keys].step
        if step.share is None:
            self._run(now, q, weights, now.batch(self.keys), out)
            return
        # Each tensor-parallel rank picks for the same rows in every layer, so it needs no other rank's candidates.
        rows = step.share.rows
        q, own = q[rows], out.new_empty(rows.stop - rows.start, self.k)
        self._run(now, q, weights[rows], pooled(step.share.batch, self.keys.ratio), own[: len(q)])
        out[: step.num_tokens] = get_tp_group().all_gather(own, dim=0)[: step.num_tokens]

    def _run(self, now: Pass, q: Tensor, weights: Tensor, batch: so.Batch, out: Tensor) -> None:
        results = self.call(now, q, weights, batch)(out=out)
        if self.top_blocks:
            now.candidates = results[1]
