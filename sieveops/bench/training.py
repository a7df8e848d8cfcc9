"""The "train" rows: one op of a training step, on plain bf16 keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sieveops import train
from sieveops._conformance.oracles.picked import Bounded
from sieveops._conformance.verification import oracle_module
from sieveops._data.chunks import runs
from sieveops._ops.attention_target import attention_target
from sieveops._ops.indexer_scores import indexer_scores
from sieveops._ops.indexer_scores_backward import indexer_scores_backward
from sieveops._ops.sparse_attention_backward import sparse_attention_backward
from sieveops.bench.case import INDEX_DIM, Case
from sieveops.bench.limit import row_dim
from sieveops.conformance import compare

_ROWS_A_CHECK = 256


@dataclass
class TrainingCall:
    """An op, and its arguments by name.

    Attributes:
        by_row: those that have an entry for each row.
        summed: which of the results is the keys' gradient, if any is.
    """

    op: Callable[..., Any]
    by_row: dict[str, Tensor]
    keys: dict[str, Tensor]
    scale: dict[str, float]
    summed: int | None = None

    def run(self, case: Case, backend: str | None, call: Callable[..., Any] | None = None) -> Any:
        """Runs the op, or hands it with its arguments to `call`."""
        given: dict[str, Any] = {**self.by_row, **self.keys, **self.scale, "backend": backend}
        if self.summed is not None:
            given["deterministic"] = case.deterministic
        return self.op(**given) if call is None else call(self.op, **given)

    def verify(self, result: Any, rows: list[int]) -> None:
        """Checks these rows, and the whole gradient of one key that each of them picked."""
        some: dict[str, Any] = {name: each[rows] for name, each in self.by_row.items()} | self.keys | self.scale
        if self.summed is None:
            compare.verify(self.op, result[rows], **some)
            return
        oracle, chosen = oracle_module(self.op.__name__), self.by_row["indices"][rows, 0].unique()
        reference = getattr(oracle, self.op.__name__)
        got, want = [each[rows] for each in result], list(reference(**some))
        got[self.summed], want[self.summed] = result[self.summed][chosen], self._gradient_of(chosen, reference)
        oracle.rule(got, want, some)

    def _gradient_of(self, chosen: Tensor, reference: Callable[..., Any]) -> Bounded:
        """Given the forward's results, a key's gradient depends on no other key. No row picks a key twice."""
        indices, keys = self.by_row["indices"], {name: each[chosen] for name, each in self.keys.items()}
        parts = []
        for rows in runs(len(indices), _ROWS_A_CHECK):
            is_picked, columns = (indices[rows, :, None] == chosen).max(1)
            given = {name: each[rows] for name, each in self.by_row.items()}
            given["indices"] = torch.where(is_picked, torch.arange(len(chosen), device=chosen.device), -1)
            if "grad_scores" in given:
                given["grad_scores"] = given["grad_scores"].gather(1, columns)
            parts.append(reference(**given, **keys, **self.scale)[self.summed])
        return Bounded(*(torch.stack(each).sum(0) for each in zip(*parts, strict=True)))


def make_training_call(case: Case, indices: Tensor, scale: float) -> TrainingCall:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=indices.device)

    if case.op in ("scores", "scores_backward"):
        q, weights = normal(case.rows, case.index_heads, INDEX_DIM), normal(case.rows, case.index_heads).float()
        by_row, keys = {"q": q, "weights": weights, "indices": indices}, {"keys": normal(case.context, INDEX_DIM)}
        if case.op == "scores":
            return TrainingCall(indexer_scores, by_row, keys, {})
        by_row["grad_scores"] = normal(*indices.shape, dtype=torch.float32)
        return TrainingCall(indexer_scores_backward, by_row, keys, {}, summed=2)

    q, kv = normal(case.rows, case.heads, row_dim(case.format)), normal(case.context, row_dim(case.format))
    out, lse = train.sparse_attention(q, kv, indices, scale, return_lse=True)
    by_row = {"q": q, "indices": indices, "lse": lse}
    if case.op == "target":
        return TrainingCall(attention_target, by_row, {"kv": kv}, {"scale": scale})
    by_row |= {"output": out, "grad_output": normal(*out.shape)}
    return TrainingCall(sparse_attention_backward, by_row, {"kv": kv}, {"scale": scale}, summed=1)
