"""One layer's paged caches, in the form in which `generate` handles a cache."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from sieveops._data.cache import PagedCache

PAGE_SIZE = 64
_GROWTH = 1.25


class PagedLayer(CacheLayerMixin):
    """Request b's page p is page `p * requests + b`, so the caches grow at their end. Padding is never stored.

    Attributes:
        mask: bool `[requests, columns]`, which of the columns seen so far held a token; None before the first.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.caches: dict[str, PagedCache] = {}
        self.mask: Tensor | None = None
        self.is_initialized = False

    def reserve(self, name: str, format: str, dim: int, num_pages: int, requests: int, device: Any) -> PagedCache:
        """The cache of that name with at least `num_pages` pages. One that holds tokens keeps its format."""
        old = None if self.mask is None else self.caches.get(name)
        if old is not None and old.num_pages >= num_pages:
            return old
        if old is not None:
            format, num_pages = old.format, max(num_pages, int(old.num_pages // requests * _GROWTH) * requests)
        # A cache that was filled in inference mode must stay writable outside it.
        with torch.inference_mode(False):
            new = PagedCache.zeros(format, num_pages, PAGE_SIZE, dim=dim, device=device)
        if old is not None:
            for target, source in zip(new.planes, old.planes, strict=True):
                target[: len(source)] = source
        self.caches[name] = new
        return new

    def get_seq_length(self) -> int:
        return 0 if self.mask is None else self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many columns to drop, and a positive one, as in transformers 5.17, to keep."""
        if self.mask is not None and tokens_to_remove:
            self.mask = self.mask[:, :tokens_to_remove]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_requests(lambda tensor: tensor[:, torch.as_tensor(indices, device=tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_requests(lambda tensor: tensor.repeat_interleave(repeats, 1))

    def _map_requests(self, change: Callable[[Tensor], Tensor]) -> None:
        """Applies `change` to tensors whose second axis is the requests."""
        if self.mask is None:
            return
        with torch.inference_mode(False):
            for name, cache in self.caches.items():
                planes = (change(plane.unflatten(0, (-1, len(self.mask)))).flatten(0, 1) for plane in cache.planes)
                self.caches[name] = PagedCache(cache.format, *(plane.contiguous() for plane in planes))
        self.mask = change(self.mask.T).T

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache was filled by a model on sieveops, and only such a model can continue from it")

    lazy_initialization = update


def adopt(cache: Any, num_layers: int) -> list[PagedLayer]:
    """The cache's layers, after making them ours in place, so that the caller's own cache object fills up."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        kind = "an offloaded one" if isinstance(cache, DynamicCache) else type(cache).__name__
        raise ValueError(
            f"sieveops keeps its own paged cache and needs the default DynamicCache, got {kind}: "
            "leave cache_implementation unset"
        )
    if not cache.layers or not isinstance(cache.layers[0], PagedLayer):
        if cache.get_seq_length():
            raise ValueError("the cache was filled without sieveops: start from an empty one")
        cache.layers[:] = [PagedLayer() for _ in range(num_layers)]
    return cast(list[PagedLayer], cache.layers)
