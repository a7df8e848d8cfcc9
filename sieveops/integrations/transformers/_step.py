"""One forward pass's tokens, as the rows of a `Batch`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.chunks import row_chunks
from sieveops.integrations.transformers._cache import PAGE_SIZE, PagedLayer

_ROWS_PER_CHUNK = 2048  # absorbed queries and outputs take 270 KB a row at 128 heads


class Rows(NamedTuple):
    slots: Tensor  # where each new token goes; -1 for padding
    chunks: list[tuple[slice, Batch]]


class Step:
    """A token's position is its rank among its request's tokens, so padding may lie anywhere and is never seen."""

    def __init__(self, tokens: Tensor, mask: Any, layers: list[PagedLayer] | None, fp8: bool) -> None:
        self.requests, self._new = tokens.shape[:2]
        self.fp8, self._layers = fp8, layers
        first = layers[0] if layers else PagedLayer()
        past = first.mask if first.mask is not None else tokens.new_ones((self.requests, 0), dtype=torch.bool)
        if len(past) != self.requests:
            raise ValueError(f"the cache holds {len(past)} requests, but the input has {self.requests}")
        if mask is None:
            self._mask = torch.nn.functional.pad(past, (0, self._new), value=True)
        else:
            self._mask = _checked_mask(mask, past, self._new)
        self.num_pages = max(-(-self._mask.shape[1] // PAGE_SIZE), 1) * self.requests
        self._rows: dict[torch.device, Rows] = {}

    def layer(self, index: int) -> PagedLayer:
        return PagedLayer() if self._layers is None else self._layers[index]

    def rows_on(self, device: torch.device) -> Rows:
        if device not in self._rows:
            mask = self._mask.to(device)
            new = slice(mask.shape[1] - self._new, None)
            lengths = (mask.cumsum(1, dtype=torch.int32)[:, new] * mask[:, new]).flatten()
            table = torch.arange(self.num_pages, dtype=torch.int32, device=device).view(-1, self.requests).T
            batch = Batch(lengths, table.contiguous())
            positions = (lengths - 1).view(self.requests, -1)
            slots = (positions // PAGE_SIZE * self.requests + table[:, :1]) * PAGE_SIZE + positions % PAGE_SIZE
            chunks = list(row_chunks(batch, len(lengths), _ROWS_PER_CHUNK))
            self._rows[device] = Rows(torch.where(mask[:, new], slots, -1).flatten(), chunks)
        return self._rows[device]

    def commit(self) -> None:
        """Counts the new tokens as cached. A pass that fails midway thus leaves the cache as it was."""
        for layer in self._layers or ():
            layer.mask, layer.is_initialized = self._mask, True


def _checked_mask(mask: Any, past: Tensor, new: int) -> Tensor:
    requests, seen = past.shape
    if not isinstance(mask, Tensor) or mask.shape != (requests, seen + new):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be a padding mask of shape [{requests}, {seen + new}] on sieveops, "
            f"over the {seen} cached and {new} new tokens; got {got}"
        )
    mask = mask.to(past.device) != 0
    if seen and not torch.equal(mask[:, :seen], past):
        raise ValueError("attention_mask must not change for tokens that sieveops has already cached")
    return mask
