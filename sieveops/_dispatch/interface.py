"""What a backend is asked, and how it answers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sieveops._dispatch.hardware import Hardware


class UnsupportedError(RuntimeError):
    """No permitted backend can run the call."""


class CacheTraits(NamedTuple):
    """What selection may know of a cache and of the way a call addresses it.

    Attributes:
        alignment: the largest power of two, up to 16, that divides the byte address of every token's values and
            rope. It is lower if the scales are not aligned to their own size (at most 4), and 0 if a row's elements
            are not adjacent.
        packing: "cache" if every plane is contiguous, "pages" if each page is, else "strided".
        addressing: "slots" with no `Batch`, "paged" with a block table, else "packed".
        page_stride: the bytes from one page of the first plane to the next.
    """

    format: str
    dim: int
    page_size: int
    alignment: int = 16
    packing: str = "cache"
    addressing: str = "slots"
    page_stride: int = 0


class Combination(NamedTuple):
    """All that selection may depend on. It holds no tensors. Read fields by name: later releases add more.

    Attributes:
        dtype: of the main input: q, values, scores or outs.
        out_dtype: of the first result.
        dim: the width of a query (with its rope), of a stored row, or of a partial output.
        k: how many positions are kept, or the width of the indices.
        parts: how many partial results a merge takes.
        features: the optional arguments in use.
        rows: the batch's size class: "few" (to 16 rows), "some" (to 512), "many", or "any" when the choice must
            not depend on it.
        rows_per_request: of a uniform `Batch`, capped at 32; 0 when ragged or unknown.
        causal: whether the `Batch` came from `Batch.causal`, without compression.
        plain_topk: the caller's promise of that name to `sparse_attention`.
        outgrows_workspace: whether `indexer_topk`'s fp32 logits, as wide as its bound, exceed its workspace.
    """

    op: str
    hardware: Hardware
    dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    cache: CacheTraits | None = None
    extra_cache: CacheTraits | None = None
    heads: int = 0
    dim: int = 0
    value_dim: int = 0
    k: int = 0
    parts: int = 0
    features: frozenset[str] = frozenset()
    rows: str = "any"
    rows_per_request: int = 0
    causal: bool = False
    plain_topk: bool = False
    outgrows_workspace: bool = False

    @property
    def format(self) -> str | None:
        return self.cache.format if self.cache else None

    @property
    def page_size(self) -> int:
        return self.cache.page_size if self.cache else 0

    @property
    def alignment(self) -> int:
        return self.cache.alignment if self.cache else 16


@dataclass(frozen=True)
class Support:
    """A backend's answer. With a yes, `reasons` holds caveats that `explain` shows."""

    supported: bool
    priority: int = 0
    reasons: tuple[str, ...] = ()

    @classmethod
    def yes(cls, priority: int = 0, notes: tuple[str, ...] = ()) -> "Support":
        return cls(True, priority, tuple(notes))

    @classmethod
    def no(cls, reason: str, *more: str) -> "Support":
        return cls(False, 0, (reason, *more))

    def __bool__(self) -> bool:
        return self.supported


class Backend:
    """A way to run ops. Give it one method per op, named after the op, that fills the results in its `call`.

    Attributes:
        name: one word, by which overrides choose it.
        family: a name that selects this backend together with its relatives, such as "cuda".
        features: the optional arguments that it understands. Dispatch declines it for any other.
        elements: the kinds of stored number that it can decode. Dispatch declines it for a cache with any other.
        invariant_logits: a promise that a logit's bits depend only on its query row, weights and key, and that
            `indexer_topk` gives exact ties to the lowest position. Conformance holds a backend to it.
        verification: how far it has been checked, for `sieveops info`.
    """

    name: str
    family: str | None = None
    features: frozenset[str] = frozenset()
    elements: frozenset[str] = frozenset({"bf16", "fp16", "fp32", "e4m3", "int8", "ue8m0"})
    invariant_logits: bool = False
    verification: str = "not stated"

    def supports_combination(self, combination: Combination) -> Support:
        """Asked only about ops that it implements and features that it declares. The answer is cached."""
        raise NotImplementedError

    def features_of(self, op: str) -> frozenset[str]:
        """The features that it understands in one op: by default, all of `features`."""
        return frozenset(self.features)

    def implements(self, op: str) -> bool:
        return callable(getattr(self, op, None))
