"""`Batch`: which cached tokens each query row sees."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.cache import PagedCache
from sieveops._data.ordering import count_not_above
from sieveops._data.tensors import as_int32
from sieveops._torch_internals import pytree

_TENSORS = ("lengths", "block_table", "cu_seqlens_q", "starts")


class Batch:
    """Says which cached tokens each of T flat query rows sees. It holds the tensors by reference.

    Args:
        lengths: `[T]`. Row t sees positions `0 <= p < lengths[t]`. Negative counts as 0, and ops clamp a length to
            `max_length` and to what the block table or cache can hold.
        block_table: `[B, pages]`, each request's page numbers. A position on a page outside the cache is not seen.
            Without it the cache is one packed run.
        cu_seqlens_q: `[B + 1]`. Request b owns rows `cu_seqlens_q[b] : cu_seqlens_q[b + 1]`, and other rows see
            nothing. Without it every request owns `T / B` adjacent rows.
        starts: `[T]`, for a packed cache: position p of row t is slot `starts[t] + p`.
        max_length: a host-side bound on the lengths, and the width of the logits. Under graph capture it must bound
            every replay. The default is the table's capacity, or the cache's when packed.
    """

    __module__ = "sieveops"  # which pickles name

    def __init__(
        self,
        lengths: Tensor,
        block_table: Tensor | None = None,
        *,
        cu_seqlens_q: Tensor | None = None,
        starts: Tensor | None = None,
        max_length: int | None = None,
    ) -> None:
        shape = check.tensor("lengths", lengths, "T", check.INDICES)
        device = lengths.device
        if block_table is not None:
            check.tensor("block_table", block_table, "BP", check.INDICES, device)
        if cu_seqlens_q is not None:
            (bounds,) = check.tensor("cu_seqlens_q", cu_seqlens_q, "B", check.INDICES, device)
            if bounds == 0 or (block_table is not None and bounds != block_table.shape[0] + 1):
                expected = "B + 1" if block_table is None else block_table.shape[0] + 1
                raise ValueError(
                    f"cu_seqlens_q must have shape [{expected}], one more than the requests, got [{bounds}]"
                )
        if starts is not None:
            if block_table is not None:
                raise ValueError("starts is for a packed cache and cannot be given together with block_table")
            check.shaped("starts", starts, shape, check.INDICES, device)
        self.lengths = lengths
        self.block_table = block_table
        self.cu_seqlens_q = cu_seqlens_q
        self.starts = starts
        self.max_length = None if max_length is None else check.integer("max_length", max_length, 0)
        self.is_causal = False
        self.compress_ratio = 1

    @classmethod
    def causal(
        cls,
        seq_lens: Tensor,
        block_table: Tensor | None,
        *,
        cu_seqlens_q: Tensor | None = None,
        compress_ratio: int = 1,
        max_length: int | None = None,
    ) -> "Batch":
        """Row j of a request's n rows sees `(seq_len - n + j + 1) // compress_ratio` positions.

        `seq_lens [B]` includes the new rows. The result's `lengths` is `seq_lens`, and its `is_causal` is true.
        """
        (requests,) = check.tensor("seq_lens", seq_lens, "B", check.INDICES)
        batch = cls(seq_lens, block_table, cu_seqlens_q=cu_seqlens_q, max_length=max_length)
        batch.is_causal = True
        batch.compress_ratio = check.integer("compress_ratio", compress_ratio, 1)
        if requests != batch.num_requests:
            raise ValueError(f"seq_lens must have shape [{batch.num_requests}], one per request, got [{requests}]")
        return batch

    @property
    def num_requests(self) -> int:
        """B. A packed batch that names no requests counts as one."""
        if self.block_table is not None:
            return self.block_table.shape[0]
        if self.cu_seqlens_q is not None:
            return self.cu_seqlens_q.shape[0] - 1
        return self.lengths.shape[0] if self.is_causal else 1

    def width(self, cache: PagedCache) -> int:
        """`max_length`, or its default over this cache: the width of the logits."""
        return self._capacity(cache) if self.max_length is None else self.max_length

    def length_limit(self, cache: PagedCache | None) -> int:
        """What ops clamp every length to. In a packed cache a position is also unseen when its slot lies outside."""
        bound = check.INT32_MAX if self.max_length is None else self.max_length
        if cache is None:
            return bound
        if self.block_table is None:
            return self.width(cache)
        return min(bound, self.block_table.shape[1] * cache.page_size)

    def row_lengths(self, num_rows: int) -> Tensor:
        """Each row's length as int32 `[num_rows]`: 0 for padding rows, and at most `max_length` if that was given."""
        self._check_rows("batch", check.integer("num_rows", num_rows, 0))
        if not self.is_causal and self.cu_seqlens_q is None:
            lengths = self.lengths
        elif self.num_requests == 0:
            lengths = self.lengths.new_zeros(num_rows)
        else:
            lengths = self._owned_lengths(num_rows)
        return lengths.clamp(0, check.INT32_MAX if self.max_length is None else self.max_length).to(torch.int32)

    def row_requests(self, num_rows: int) -> Tensor:
        """Each row's request as int64 `[num_rows]`. A padding row gets the nearest request; its length is 0."""
        return self._requests_of(self._row_numbers(num_rows)).long()

    def _row_numbers(self, num_rows: int) -> Tensor:
        """In int32, like all arithmetic on rows: Ascend divides int64 on a slow side processor."""
        return torch.arange(num_rows, dtype=torch.int32, device=self.lengths.device)

    def _requests_of(self, rows: Tensor) -> Tensor:
        if self.cu_seqlens_q is None:
            return rows // max(rows.shape[0] // max(self.num_requests, 1), 1)
        return (count_not_above(as_int32(self.cu_seqlens_q), rows) - 1).clamp(0, max(self.num_requests - 1, 0))

    def _owned_lengths(self, num_rows: int) -> Tensor:
        rows, lengths = self._row_numbers(num_rows), as_int32(self.lengths)
        requests = self._requests_of(rows)
        if self.cu_seqlens_q is None:
            ends, is_owned = (requests + 1) * (num_rows // self.num_requests), None
        else:
            bounds = as_int32(self.cu_seqlens_q)
            ends = bounds[1:].index_select(0, requests)
            is_owned = (bounds.index_select(0, requests) <= rows) & (rows < ends)
        if self.is_causal:
            lengths = lengths.index_select(0, requests).clamp(min=0) - (ends - 1 - rows)
            if self.compress_ratio > 1:
                lengths = lengths // self.compress_ratio
        return lengths if is_owned is None else torch.where(is_owned, lengths, 0)

    def _capacity(self, cache: PagedCache) -> int:
        return cache.num_slots if self.block_table is None else self.block_table.shape[1] * cache.page_size

    def _check_rows(self, name: str, num_rows: int) -> None:
        if not self.is_causal and self.lengths.shape[0] != num_rows:
            raise ValueError(
                f"{name}.lengths must have shape [{num_rows}], one per row, got {list(self.lengths.shape)}"
            )
        if self.cu_seqlens_q is None:
            requests = self.num_requests
            if (num_rows % requests if requests else num_rows) != 0:
                raise ValueError(
                    f"{name} has {requests} requests and no cu_seqlens_q, so the number of rows must be a multiple "
                    f"of {requests}, got {num_rows}"
                )

    def _normalized(self) -> "Batch":
        """This batch with int32 tensors of unit stride, as backends are promised."""
        for tensor in (self.lengths, self.block_table, self.cu_seqlens_q, self.starts):
            if tensor is not None and (tensor.dtype != torch.int32 or tensor.stride(-1) != 1):
                leaves, context = _flatten(self)
                return _unflatten(map(as_int32, leaves), context)
        return self

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in _flatten(self)[1][0])
        causal = f", causal, compress_ratio={self.compress_ratio}" if self.is_causal else ""
        return f"Batch({shapes}, max_length={self.max_length}{causal})"


def check_batch(name: str, batch: Batch, num_rows: int, device: torch.device | None) -> None:
    if not isinstance(batch, Batch):
        raise TypeError(f"{name} must be a Batch, got {type(batch).__name__}")
    if device is not None and batch.lengths.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {batch.lengths.device}")
    batch._check_rows(name, num_rows)


def _flatten(batch: Batch) -> tuple[list[Tensor], list[Any]]:
    names = [name for name in _TENSORS if getattr(batch, name) is not None]
    return [getattr(batch, name) for name in names], [names, batch.max_length, batch.is_causal, batch.compress_ratio]


def _flatten_with_keys(batch: Batch) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    leaves, context = _flatten(batch)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(context[0], leaves, strict=True)], context


def _unflatten(leaves: Iterable[Any], context: Any) -> Batch:
    batch = object.__new__(Batch)
    names, batch.max_length, batch.is_causal, batch.compress_ratio = context
    present = dict(zip(names, leaves, strict=True))
    for name in _TENSORS:
        setattr(batch, name, present.get(name))
    return batch


torch.serialization.add_safe_globals([Batch, (Batch, "sieveops._batch.Batch")])
pytree.register_pytree_node(
    Batch, _flatten, _unflatten, serialized_type_name="sieveops.Batch", flatten_with_keys_fn=_flatten_with_keys
)
