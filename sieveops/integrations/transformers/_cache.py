"""One layer's paged caches, in the form in which `generate` handles a cache."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from sieveops._data.cache import PagedCache
from sieveops._torch_internals import mark_static_address

PAGE_SIZE = 64
_GROWTH = 1.25


class Recent(NamedTuple):
    """Rows that matter only for a while: a sliding window's, or the parts of an unfinished pool."""

    rows: Tensor  # [requests, depth or more, dim], ending with each request's last token
    depth: int  # how many the next token may need


class PagedLayer(CacheLayerMixin):
    """Request b's page p is page `p * requests + b`, so the caches grow at their end. Padding is never stored.

    Attributes:
        capacity: the columns of a static cache, whose tensors keep their shapes and addresses; else None.
        mask: bool `[requests, columns]`, which of the columns seen so far held a token; None before the first.
        record_past: whether to keep all `recent` rows until the next `crop`, so that drafts can be taken back.
        followers: the cache's later layers, if this is its first.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, capacity: int | None = None, record_past: bool = False) -> None:
        super().__init__()
        self.capacity, self.record_past = capacity, record_past
        self.followers: Sequence[PagedLayer] = ()
        self._clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedLayer.__init__(self)  # a layer that an earlier release pickled has fewer attributes
        self.__dict__.update(state)

    def _clear(self) -> None:
        self.caches: dict[str, PagedCache] = {}
        self.recent: dict[str, Recent] = {}
        self.mask: Tensor | None = None
        self._length: Tensor | None = None  # of a static cache
        self.is_initialized = self._was_made_in_graph = False

    def reset(self) -> None:
        if self._length is None:
            self._clear()
        else:
            self._length.zero_()

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.capacity is not None and not self.record_past

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reserve(self, name: str, format: str, dim: int, num_pages: int, requests: int, device: Any) -> PagedCache:
        """The cache of that name with at least `num_pages` pages. One that holds tokens keeps its format."""
        old = None if self.mask is None else self.caches.get(name)
        if old is not None and old.num_pages >= num_pages:
            return old
        if old is not None:
            format, num_pages = old.format, max(num_pages, int(old.num_pages // requests * _GROWTH) * requests)
        with _writable():
            new = PagedCache.zeros(format, num_pages, PAGE_SIZE, dim=dim, device=device)
        if old is not None:
            for target, source in zip(new.planes, old.planes, strict=True):
                target[: len(source)] = source
        for plane in new.planes:
            self._pin(plane)
        self.caches[name] = new
        return new

    def commit(self, mask: Tensor, length: int | Tensor, recent: dict[str, Recent]) -> None:
        """Counts the first `length` columns of `mask` as cached."""
        self.mask, self.is_initialized = self._kept(self.mask, mask), True
        if self.capacity is not None:
            self._length = self._kept(self._length, mask.new_zeros((), dtype=torch.int64) + length)
        for name, (rows, depth) in recent.items():
            old = self.recent.get(name)
            self.recent[name] = Recent(self._kept(None if old is None else old.rows, rows), depth)

    def _kept(self, old: Tensor | None, new: Tensor) -> Tensor:
        """`new`, which a static cache holds in `old`'s memory."""
        if self.capacity is None:
            return new
        if old is not None and old.shape == new.shape:
            return old.copy_(new)
        with _writable():
            return self._pin(new.clone())

    def _pin(self, tensor: Tensor) -> Tensor:
        """Tells the compiler that a CUDA graph may write to a static cache's tensor in place."""
        if self.capacity is not None:
            if torch.compiler.is_compiling():
                self._was_made_in_graph = True
            else:
                mark_static_address(tensor)
        return tensor

    def leave_graph_memory(self) -> None:
        """Copies what a compiled first pass has made, as the next CUDA graph to run would overwrite it."""
        if not self._was_made_in_graph or self.mask is None:
            return
        caches, state = self.caches, (self.mask, self.get_seq_length(), self.recent)
        self._clear()
        for name, cache in caches.items():
            self.caches[name] = PagedCache(cache.format, *(self._kept(None, plane) for plane in cache.planes))
        self.commit(*state)

    def get_seq_length(self) -> Any:
        if self._length is not None:
            return self._length
        return 0 if self.mask is None else self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity or self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return self.capacity or -1

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many columns to drop, and a positive one, as in transformers 5.17, to keep."""
        if self.mask is None:
            return
        seen = int(self.get_seq_length())
        length = len(range(seen)[: tokens_to_remove or None])
        # The first layer asks for all, so that a refusal leaves the whole cache as it was.
        for rows, depth in (each for layer in (self, *self.followers) for each in layer.recent.values()):
            if length and seen > rows.shape[1] and seen - length > rows.shape[1] - depth:
                raise ValueError(
                    f"cannot crop {seen - length} tokens, as the windows and pools before them are gone: "
                    "call cache.activate_past_recording() before the tokens that may be taken back"
                )
        removed = self.mask[:, length:seen].sum(1, keepdim=True)
        recent = {
            name: Recent(last_rows(rows, rows.shape[1] - removed.to(rows.device), depth), depth)
            for name, (rows, depth) in self.recent.items()
        }
        self.commit(self.mask if self.capacity else self.mask[:, :length], length, recent)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_requests(lambda tensor, axis: tensor.movedim(axis, 0)[_on(tensor, indices)].movedim(0, axis))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_requests(lambda tensor, axis: tensor.repeat_interleave(repeats, axis))

    def _map_requests(self, change: Callable[[Tensor, int], Tensor]) -> None:
        """Applies `change` to every tensor, with the axis of its requests."""
        if self.mask is None:
            return
        with _writable():
            for name, cache in self.caches.items():
                planes = (change(plane.unflatten(0, (-1, len(self.mask))), 1).flatten(0, 1) for plane in cache.planes)
                pairs = zip(cache.planes, planes, strict=True)
                self.caches[name] = PagedCache(cache.format, *(self._kept(old, new.contiguous()) for old, new in pairs))
        recent = {name: Recent(change(rows, 0), depth) for name, (rows, depth) in self.recent.items()}
        self.commit(change(self.mask, 0), self.get_seq_length(), recent)

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache was filled by a model on sieveops, and only such a model can continue from it")

    lazy_initialization = update


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, i]]`."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def last_rows(rows: Tensor, ends: Tensor, count: int) -> Tensor:
    """Each request's `count` rows before `ends [requests, 1]`. Those before the first are filler."""
    return take_rows(rows, (ends + torch.arange(-count, 0, device=rows.device)).clamp(min=0))


def _on(tensor: Tensor, indices: Any) -> Tensor:
    return torch.as_tensor(indices, device=tensor.device)


def _writable() -> AbstractContextManager[Any]:
    """What is made in inference mode could not be written outside it."""
    return nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)
