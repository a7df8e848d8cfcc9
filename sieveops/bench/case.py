"""One row of a benchmark table."""

from dataclasses import dataclass, replace
from typing import Literal

PAGE_SIZE = 64
INDEX_DIM = 128
CONTEXT = 32768

Op = Literal["step", "host", "logits", "topk", "indexer_topk", "attention"]


@dataclass(frozen=True)
class Case:
    """A shape to time. A "step" is `indexer_topk` then `sparse_attention`, and "host" is its eager host time.

    Attributes:
        rows_each: causal rows at the end of each request.
        scores: how scores are spread: "random", "clustered", "sorted", "reversed" or "tied".
        ragged: lengths are log-uniform from 1/128 of the context up to it, under a bound a quarter longer.
        packed: index keys lie in one run instead of shuffled pages.
        limit: microseconds that an H100 SXM's bandwidth or tensor cores allow.
        target: the peer's time over ours that we aim for on that card; a `gate` is a headline row.
    """

    op: Op
    batch: int = 1
    rows_each: int = 1
    context: int = CONTEXT
    heads: int = 0
    index_heads: int = 64
    k: int = 2048
    format: str = "fp8_ds_mla"
    scores: str = "random"
    ragged: bool = False
    packed: bool = False
    limit: float | None = None
    target: float | None = None
    triton_target: float | None = None
    gate: bool = False
    has_peer: bool = True

    @property
    def name(self) -> str:
        """The op and whatever differs from the defaults, such as "step-h16-b32-n3"."""
        context = f"{self.context >> 10}k" if self.context % 1024 == 0 else str(self.context)
        parts = (
            "prefill" if self.is_prefill else "",
            self.op,
            f"h{self.heads}" if self.heads else "",
            f"i{self.index_heads}" if self.index_heads != Case.index_heads else "",
            f"t{self.rows}" if self.is_prefill else f"b{self.batch}",
            f"n{self.rows_each}" if self.rows_each > 1 and not self.is_prefill else "",
            "ragged" if self.ragged else f"c{context}" if self.context != CONTEXT else "",
            self.format if self.format != Case.format else "",
            self.scores if self.scores != Case.scores else "",
            "packed" if self.packed else "",
        )
        return "-".join(filter(None, parts))

    @property
    def rows(self) -> int:
        return self.batch * self.rows_each

    @property
    def is_prefill(self) -> bool:
        return self.rows_each > 16

    @property
    def scores_keys(self) -> bool:
        return self.op not in ("topk", "attention")

    @property
    def attends(self) -> bool:
        return self.op in ("step", "host", "attention")

    @property
    def max_length(self) -> int:
        return self.context * 5 // 4 if self.ragged else self.context

    @property
    def seq_lens(self) -> list[int]:
        if not self.ragged:
            return [self.context] * self.batch
        # Evenly spaced quantiles keep the total the same in every run; the stride mixes long with short.
        order = sorted(range(self.batch), key=lambda index: index * 0.618 % 1)
        return [round(self.context / 128 ** (index / max(self.batch - 1, 1))) for index in order]

    def shrunk(self) -> "Case":
        """A shape of the same kind that a CPU runs in milliseconds."""
        small = replace(self, limit=None, target=None, triton_target=None, gate=False)
        return replace(small, batch=2 - self.is_prefill, rows_each=min(self.rows_each, 32), context=1024, k=128)
