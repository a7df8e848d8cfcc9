"""`PagedCache`: a named byte layout over the caller's tensors."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from sieveops._data import checks as check
from sieveops._data.formats import find_format
from sieveops._data.planes import Fields, alignment_of, packing_of, read_geometry, view_fields, view_pages


class PagedCache:
    """A paged key or latent cache in a named format. It holds the planes by reference and copies nothing.

    Args:
        format: the format's name, such as "fp8_ds_mla" or "fp8_index".
        planes: the format's tensors, as `[pages, page_size, width]` (with or without a KV-head axis of size 1), flat
            by token or flat by page. Pages may be strided.
        page_size: tokens a page, for flat planes. A flat planar plane needs it; otherwise the default is 1.
    """

    def __init__(self, format: str, *planes: Tensor, page_size: int | None = None) -> None:
        if page_size is not None:
            page_size = check.integer("page_size", page_size, 1)
        self.layout, self.page_size, self._rows_per_page = read_geometry(format, planes, page_size)
        self.format = format
        self.planes = planes
        self.dim = self.layout.dim

    @classmethod
    def zeros(
        cls,
        format: str,
        num_pages: int,
        page_size: int,
        *,
        dim: int | None = None,
        device: torch.device | str | None = None,
    ) -> "PagedCache":
        """A new cache that reads as zeros. `dim` is needed by formats of any width; an "fp8" cache gets scale 1."""
        spec = find_format(format)
        num_pages, page_size = check.integer("num_pages", num_pages, 0), check.integer("page_size", page_size, 1)
        if dim is None and not spec.dims:
            raise ValueError(f"dim must be given for format {format!r}, which holds rows of any width")
        dim = spec.dims[0] if dim is None else check.integer("dim", dim, 1)
        if spec.dims and dim not in spec.dims:
            raise ValueError(f"dim of format {format!r} must be {' or '.join(map(str, spec.dims))}, got {dim}")
        layout = spec.layout(dim)
        planes = []
        for plane in layout.token_planes:
            shape = (num_pages, page_size) if plane.name == "scales" else (num_pages, page_size, plane.width)
            planes.append(torch.zeros(shape, dtype=plane.dtype, device=device))
        if layout.scale_rule == "fixed":
            planes.append(torch.ones(1, dtype=torch.float32, device=device))
        return cls(format, *planes)

    @property
    def num_pages(self) -> int:
        return self.planes[0].shape[0] // self._rows_per_page

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def device(self) -> torch.device:
        return self.planes[0].device

    @cached_property
    def fields(self) -> Fields:
        """For backends: the values, rope, scales and padding as `[pages, page_size, n]` views, as `layout` has them."""
        pages = list(self._pages)
        with torch.inference_mode(False):
            if self.layout.scale_rule == "fixed":
                pages.append(self.planes[1].detach().view(1, 1, 1).expand(self.num_pages, self.page_size, 1))
            return view_fields(self.layout, pages)

    @cached_property
    def _pages(self) -> list[Tensor]:
        pairs = zip(self.planes, self.layout.token_planes, strict=False)
        # These views are kept, and one made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return [view_pages(tensor, plane, self.num_pages, self.page_size) for tensor, plane in pairs]

    @cached_property
    def _alignment(self) -> int:
        return alignment_of(self.layout, self.fields)

    @cached_property
    def _packing(self) -> str:
        return packing_of(self._pages)

    @cached_property
    def _page_stride(self) -> int:
        return self._pages[0].stride(0) * self._pages[0].itemsize

    @cached_property
    def _signature(self) -> str:
        """All that checks, selection and a prepared launch may read of this cache. A string keeps its hash."""
        return f"{self!r} {self._alignment} {self._packing} {[(each.dtype, each.stride()) for each in self._pages]}"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": self.format, "planes": self.planes, "page_size": self.page_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedCache.__init__(self, state["format"], *state["planes"], page_size=state["page_size"])

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.format!r}, num_pages={self.num_pages}, page_size={self.page_size}, "
            f"dim={self.dim}, device='{self.device}')"
        )


def check_cache(name: str, cache: PagedCache, device: torch.device) -> None:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"{name} must be a PagedCache, got {type(cache).__name__}: wrap it as PagedCache(format, ...)")
    if cache.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {cache.device}")
    for plane in cache.planes:
        if plane.requires_grad:
            check.refuse_gradient(name)


def _unflatten(leaves: Iterable[Any], context: Any) -> PagedCache:
    format, page_size = context
    planes = tuple(leaves)
    if all(isinstance(plane, Tensor) for plane in planes):
        return PagedCache(format, *planes, page_size=page_size)
    # torch.export maps leaves to other things, such as their dynamic shapes.
    cache = object.__new__(PagedCache)
    cache.format, cache.planes, cache.page_size = format, planes, page_size
    return cache


# A saved export holds its example inputs, and loads them with `weights_only`.
torch.serialization.add_safe_globals([PagedCache])
pytree.register_pytree_node(
    PagedCache,
    lambda cache: (list(cache.planes), [cache.format, cache.page_size]),
    _unflatten,
    serialized_type_name="sieveops.PagedCache",
    flatten_with_keys_fn=lambda cache: (
        [(pytree.SequenceKey(index), plane) for index, plane in enumerate(cache.planes)],
        [cache.format, cache.page_size],
    ),
)
