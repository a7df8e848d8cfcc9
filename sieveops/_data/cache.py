"""`PagedCache`: a named byte layout over the caller's tensors."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.formats import find_format
from sieveops._data.planes import Fields, alignment_of, packing_of, read_geometry, view_fields, view_pages
from sieveops._torch_internals import dispatch_modes, pytree, storage_at

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MOST_WRAPPED = 1024

_Place = tuple[int, torch.Size, tuple[int, ...], torch.dtype]  # a plane's address, shape, strides and type


class PagedCache:
    """A paged key or latent cache in a named format. It holds the planes by reference and copies nothing.

    Args:
        format: the format's name, such as "fp8_ds_mla" or "fp8_index".
        planes: the format's tensors, as `[pages, page_size, width]` (with or without a KV-head axis of size 1), flat
            by token or flat by page. Pages may be strided.
        page_size: tokens a page, for flat planes. A flat planar plane needs it; otherwise the default is 1.
    """

    __module__ = "sieveops"  # which pickles name

    def __init__(self, format: str, *planes: Tensor, page_size: int | None = None) -> None:
        if page_size is not None:
            page_size = check.integer("page_size", page_size, 1)
        self.layout, self.page_size, self._rows_per_page = read_geometry(format, planes, page_size)
        self.format = format
        self.planes = planes
        self.dim = self.layout.dim
        self._places: list[_Place] | None = None

    @classmethod
    def wrap(cls, format: str, *planes: Tensor, page_size: int | None = None) -> "PagedCache":
        """The same cache as `PagedCache(...)` gives, in a few microseconds if this memory has been wrapped before.

        It is for engines that hand over a new view of their cache in each call.
        """
        if torch.compiler.is_compiling() or dispatch_modes() or not planes or not all(map(_is_in_memory, planes)):
            return cls(format, *planes, page_size=page_size)
        try:
            known = _cache_at(format, page_size, *[(plane.device, _place_of(plane)) for plane in planes])
        except TypeError:  # an argument that cannot be hashed gets its clear error
            return cls(format, *planes, page_size=page_size)
        cache = object.__new__(cls)
        cache.__dict__.update(known.__dict__, planes=planes)
        return cache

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

    def _current_signature(self) -> tuple[str, bool]:
        first, last = self.planes[0], self.planes[-1]
        if first is not last or self._places != [(first.data_ptr(), first.shape, first.stride(), first.dtype)]:
            self._follow_planes()
        return self._signature, first.requires_grad or last.requires_grad

    def _follow_planes(self) -> None:
        """Drops the kept views if a plane has been pointed elsewhere, as by `plane.data = ...`."""
        places = list(map(_place_of, self.planes))
        if places != self._places:
            fresh = PagedCache(self.format, *self.planes, page_size=self.page_size)
            self.__dict__.update(fresh.__dict__)
            for kept in _KEPT:
                self.__dict__.pop(kept, None)
            self._places = places

    def __getstate__(self) -> dict[str, Any]:
        return {"format": self.format, "planes": self.planes, "page_size": self.page_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedCache.__init__(self, state["format"], *state["planes"], page_size=state["page_size"])

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.format!r}, num_pages={self.num_pages}, page_size={self.page_size}, "
            f"dim={self.dim}, device='{self.device}')"
        )


_KEPT = [name for name, member in vars(PagedCache).items() if isinstance(member, cached_property)]


def _place_of(plane: Tensor) -> _Place:
    return plane.data_ptr(), plane.shape, plane.stride(), plane.dtype


def _is_in_memory(plane: Tensor) -> bool:
    is_dense = type(plane) is Tensor and plane.layout == torch.strided
    return is_dense and (plane.is_cuda or plane.is_cpu) and plane.numel() > 0


@lru_cache(_MOST_WRAPPED, typed=True)
def _cache_at(format: str, page_size: int | None, *places: tuple[torch.device, _Place]) -> PagedCache:
    """A cache over memory that it does not own, so that remembering it keeps none alive.

    Its views are lent only to caches that hold live planes at these very places.
    """
    planes = []
    with torch.inference_mode(False):
        for device, (address, shape, strides, dtype) in places:
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            storage = storage_at(address, device, span * dtype.itemsize)
            planes.append(torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides))
    cache = PagedCache(format, *planes, page_size=page_size)
    cache._places = [place for _, place in places]
    for kept in _KEPT:
        getattr(cache, kept)
    return cache


def check_cache(name: str, cache: PagedCache, device: torch.device) -> None:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"{name} must be a PagedCache, got {type(cache).__name__}: wrap it as PagedCache(format, ...)")
    if cache.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {cache.device}")
    for plane in cache.planes:
        if plane.requires_grad:
            check.refuse_gradient(name)
    if not torch.compiler.is_compiling() and all(type(plane) in _PLAIN_TENSORS for plane in cache.planes):
        cache._follow_planes()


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
torch.serialization.add_safe_globals([PagedCache, (PagedCache, "sieveops._cache.PagedCache")])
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
