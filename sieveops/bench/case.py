"""One row of a benchmark table."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

AUTO = "auto"
PAGE_SIZE = 64
INDEX_DIM = 128
WINDOW, BLOCK_SIZE = 128, 8
CONTEXT = 32768

Op = Literal["step", "host", "logits", "topk", "indexer_topk", "attention", "quantize_query", "selection", "layer"]
TrainingOp = Literal["backward", "target", "scores", "scores_backward"]
Picks = Literal["independent", "shared", "leading", "counted", "scattered", "contended", "half_empty", "all"]


@dataclass(frozen=True)
class Case:
    """A shape to time.

    A "step" is `indexer_topk` then `sparse_attention`, and "host" is its eager host time. "selection" is the host time
    of choosing attention's backend again. A "layer" is its norms, rotations, quantising and stores. The training
    ops are attention's "backward" and "target", and the indexer's "scores" at the picks and their backward.

    Attributes:
        rows_each: causal rows at the end of each request.
        scores: how scores are spread: "random", "clustered", "sorted", "reversed" or "tied".
        ragged: lengths are log-uniform from 1/128 of the context up to it, under a bound a quarter longer.
        packed: index keys lie in one run instead of shuffled pages.
        picks: what attention reads. "independent": random slots. "shared": ascending positions that neighbouring rows
            largely share. "leading": the slots of a row's first positions, then -1; "counted" also passes `counts`,
            and "scattered" shuffles the columns. "contended": independent, but every row picks key 0. "half_empty":
            independent, and the later half -1. "all": `indices=None`.
        cast: one of the inputs, by name, and the dtype in which it is passed.
        longest: the first request's length, if it is longer than the others' `context`.
        apart: the first request and the others go in two calls, each under its own bound.
        table_length: the tokens that a row of the block table holds, if more than the requests need.
        window_format: a step also attends to a sliding window, in a second cache of this format.
        within: `indexer_topk` picks inside so many random blocks.
        backend: what runs the row, unless the command names a backend.
        label: names a row that its shape does not, or a baseline.
        baseline: another form of the same work, whose time on our own ops stands in the peer's place.
        dim, value_dim: the widths of an "attention" row's keys and values, if they are not DeepSeek's.
    """

    op: Op | TrainingOp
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
    picks: Picks = "independent"
    index_format: str = "fp8_index"
    page_size: int = PAGE_SIZE
    int64_lengths: bool = False
    longest: int = 0
    apart: bool = False
    table_length: int = 0
    window_format: str = ""
    within: int = 0
    cast: tuple[str, torch.dtype] | None = None
    deterministic: bool = False
    backend: str | None = None
    has_peer: bool = True
    label: str = ""
    baseline: "Case | None" = None
    dim: int | None = None
    value_dim: int | None = None

    @property
    def name(self) -> str:
        """The op and whatever differs from the defaults, such as "step-h16-b32-n3"."""
        context = f"{self.context >> 10}k" if self.context % 1024 == 0 else str(self.context)
        parts = (
            self.backend,
            "prefill" if self.is_prefill else "",
            self.op,
            f"h{self.heads}" if self.heads else "",
            f"i{self.index_heads}" if self.index_heads != Case.index_heads else "",
            f"t{self.rows}" if self.is_prefill else f"b{self.batch}",
            f"n{self.rows_each}" if self.rows_each > 1 and not self.is_prefill else "",
            "ragged" if self.ragged else f"c{context}" if self.context != CONTEXT else "",
            self.format if self.format != Case.format else "",
            self.scores if self.scores != Case.scores else "",
            self.picks if self.picks != Case.picks else "",
            "packed" if self.packed else "",
        )
        return self.label or "-".join(filter(None, parts))

    @property
    def rows(self) -> int:
        return self.batch * self.rows_each

    @property
    def is_prefill(self) -> bool:
        return self.rows_each > 16

    @property
    def scores_keys(self) -> bool:
        return self.op in ("step", "host", "logits", "indexer_topk")

    @property
    def attends(self) -> bool:
        return self.op in ("step", "host", "attention", "selection")

    @property
    def trains(self) -> bool:
        return self.op in get_args(TrainingOp)

    @property
    def is_on_host(self) -> bool:
        return self.op in ("host", "selection")

    @property
    def max_length(self) -> int:
        return self.table_length or self.longest or (self.context * 5 // 4 if self.ragged else self.context)

    @property
    def seq_lens(self) -> list[int]:
        if not self.ragged:
            return [self.longest or self.context] + [self.context] * (self.batch - 1)
        # Evenly spaced quantiles keep the total the same in every run; the stride mixes long with short.
        order = sorted(range(self.batch), key=lambda index: index * 0.618 % 1)
        return [round(self.context / 128 ** (index / max(self.batch - 1, 1))) for index in order]

    def forced_backend(self, asked: str) -> str | None:
        """The ops' `backend=` when the command asks for this one."""
        name = self.backend or AUTO if asked == AUTO else asked
        return None if name == AUTO else name

    def shrunk(self) -> "Case":
        """A shape of the same kind that a CPU runs in milliseconds."""
        return replace(
            self,
            batch=2 - self.is_prefill,
            rows_each=min(self.rows_each, 32),
            context=64 if self.context <= self.k else 1024,
            k=128,
            longest=min(self.longest, 2048),
            table_length=min(self.table_length, 4096),
            within=min(self.within, 32),
            backend=None,
            baseline=self.baseline and self.baseline.shrunk(),
        )
