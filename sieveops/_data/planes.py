"""Reads a cache's geometry off the shapes in which engines hold its planes."""

from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._data.elements import BYTE, E4M3
from sieveops._data.formats import find_format
from sieveops._data.layout import Field, Layout, Plane

_BYTE_DTYPES = (torch.uint8, torch.int8, E4M3)


class Geometry(NamedTuple):
    layout: Layout
    page_size: int
    rows_per_page: int  # of the first plane's leading axis: the page size when it is flat by token, else 1


class Fields(NamedTuple):
    """A cache's fields as `[pages, page_size, n]` views. Those in a byte plane are uint8, and n counts bytes."""

    values: Tensor
    rope: Tensor | None
    scales: Tensor | None
    padding: Tensor | None


def read_geometry(format: str, planes: tuple[Tensor, ...], page_size: int | None) -> Geometry:
    """Checks the planes against the format, from their shapes alone."""
    spec = find_format(format)
    expected = spec.layout(spec.dims[0] if spec.dims else 1).planes
    if len(planes) != len(expected):
        names = ", ".join(plane.name for plane in expected)
        raise ValueError(f"planes: format {format!r} takes {len(expected)} ({names}), got {len(planes)}")
    for index, (tensor, plane) in enumerate(zip(planes, expected, strict=True)):
        _check_plane_type(f"planes[{index}] ({plane.name}) of format {format!r}", tensor, plane, planes[0])

    geometry = _read_first_plane(format, planes[0], page_size)
    layout, page_size = geometry.layout, geometry.page_size
    num_pages = planes[0].shape[0] // geometry.rows_per_page
    if num_pages * page_size >= 2**31:
        raise ValueError(f"planes: slots are int32, so a cache holds under 2^31; got {num_pages * page_size}")
    if layout.scale_rule == "fixed":
        if planes[1].numel() != 1 or planes[1].dtype != torch.float32:
            raise ValueError(f"planes[1] (scale) must be fp32 [1], got {planes[1].dtype} {list(planes[1].shape)}")
    elif len(planes) > 1:
        _check_second_plane(planes[1], layout.planes[1], num_pages, page_size)
    if layout.planar and not _holds_whole_pages(planes[0], geometry):
        raise ValueError(
            f"planes[0]: a page of the planar format {format!r} must be contiguous, "
            f"got shape {list(planes[0].shape)} with strides {planes[0].stride()}"
        )
    return geometry


def _check_plane_type(name: str, tensor: Tensor, plane: Plane, first: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if "fnuz" in str(tensor.dtype):
        raise TypeError(f"{name} is {tensor.dtype}: fnuz bytes differ from the float8_e4m3fn that formats hold")
    allowed: tuple[torch.dtype, ...] = _BYTE_DTYPES if plane.dtype == BYTE else (plane.dtype,)
    if plane.name == "scales":
        allowed = (*allowed, BYTE)
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(str(dtype) for dtype in allowed)}, got {tensor.dtype}")
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device} with planes[0], got {tensor.device}")


def _read_first_plane(format: str, tensor: Tensor, page_size: int | None) -> Geometry:
    spec = find_format(format)
    shape = list(tensor.shape)
    if len(shape) == 4 and (shape[2] == 1 or shape[1] == 1):
        del shape[2 if shape[2] == 1 else 1]
    if len(shape) == 3 and shape[1] == 1 and page_size not in (None, 1):
        del shape[1]
    got = f"got shape {list(tensor.shape)}"
    if len(shape) not in (2, 3) or any(size == 0 for size in shape[1:]):
        raise ValueError(f"planes[0] of format {format!r} must be [pages, page_size, width] or [slots, width], {got}")

    layouts = [spec.layout(dim) for dim in spec.dims or (int(shape[-1]),)]
    exact = [layout for layout in layouts if layout.planes[0].width == shape[-1]]
    widths = " or ".join(str(layout.planes[0].width) for layout in layouts)
    if len(shape) == 3:
        if not exact:
            raise ValueError(f"planes[0] of format {format!r} must be {widths} wide, {got}")
        if page_size not in (None, shape[1]):
            raise ValueError(f"page_size is {page_size}, but planes[0] has pages of {shape[1]}: {got}")
        return Geometry(exact[0], int(shape[1]), 1)

    if page_size is None and layouts[0].planar:
        raise ValueError(f"a 2-D plane of the planar format {format!r} is ambiguous: pass page_size=; {got}")
    if exact:
        page_size = page_size or 1
        if shape[0] % page_size:
            hint = "" if spec.dims else f"; view a {format!r} plane that is flat by page as [pages, page_size, dim]"
            raise ValueError(f"planes[0] must hold whole pages of page_size={page_size}, got {shape[0]} slots{hint}")
        return Geometry(exact[0], page_size, page_size)
    if page_size is None:
        raise ValueError(
            f"planes[0] of format {format!r} must be {widths} wide, or one page a row with page_size=; {got}"
        )
    # Layouts come widest first, so a padded page is read at the widest dim that fits.
    for layout in layouts:
        if layout.planes[0].width * page_size <= shape[1]:
            return Geometry(layout, page_size, 1)
    raise ValueError(f"planes[0] of format {format!r} must hold {page_size} tokens of {widths} in each row, {got}")


def _width_in(tensor: Tensor, plane: Plane) -> int:
    return plane.width * plane.dtype.itemsize // tensor.dtype.itemsize


def _is_flat_by_page(tensor: Tensor, num_pages: int, page_width: int) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == num_pages and tensor.shape[1] >= page_width


def _check_second_plane(tensor: Tensor, plane: Plane, num_pages: int, page_size: int) -> None:
    width = _width_in(tensor, plane)
    accepted = ((num_pages, page_size, width), (num_pages * page_size, width))
    sizes = [size for size in tensor.shape if size != 1]
    if any(sizes == [size for size in shape if size != 1] for shape in accepted):
        return
    # With one token a page, a longer row is far more likely a wrong tensor than a padded page.
    if page_size == 1 or not _is_flat_by_page(tensor, num_pages, page_size * width):
        raise ValueError(
            f"planes[1] ({plane.name}) must be {list(accepted[0])} or {list(accepted[1])} to match planes[0], "
            f"got shape {list(tensor.shape)}"
        )


def _holds_whole_pages(tensor: Tensor, geometry: Geometry) -> bool:
    expected = 1
    for axis in range(tensor.dim() - 1, -1 if geometry.rows_per_page > 1 else 0, -1):
        if tensor.shape[axis] > 1 and tensor.stride(axis) != expected and tensor.numel():
            return False
        expected *= tensor.shape[axis]
    return True


def view_pages(tensor: Tensor, plane: Plane, num_pages: int, page_size: int) -> Tensor:
    """A checked plane as `[pages, page_size, width]`, and as uint8 if it is a byte plane."""
    if plane.dtype == BYTE:
        tensor = tensor.view(BYTE)
    width = _width_in(tensor, plane)
    if _is_flat_by_page(tensor, num_pages, page_size * width):
        tensor = tensor[:, : page_size * width]
    return tensor.detach().view(num_pages, page_size, width)


def view_fields(layout: Layout, pages: list[Tensor]) -> Fields:
    num_pages, page_size, _ = pages[0].shape

    def view(field: Field) -> Tensor:
        records, sections = pages[field.plane], layout.planes[field.plane].sections
        if len(sections) > 1:
            start, width = sum(sections[: field.section]) * page_size, sections[field.section]
            flat = records.view(num_pages, page_size * sum(sections))
            records = flat[:, start : start + width * page_size].view(num_pages, page_size, width)
        unit = records.dtype.itemsize
        return records.narrow(2, field.offset // unit, field.num_bytes // unit)

    rope, scales, padding = (view(field) if field else None for field in (layout.rope, layout.scales, layout.padding))
    return Fields(view(layout.values), rope, scales, padding)


def alignment_of(layout: Layout, fields: Fields) -> int:
    """See `Combination.alignment`."""

    def of(view: Tensor) -> int:
        if view.shape[2] > 1 and view.stride(2) != 1:
            return 0
        bits = 16 | view.data_ptr()
        for axis in (0, 1):
            if view.shape[axis] > 1:
                bits |= view.stride(axis) * view.dtype.itemsize
        return bits & -bits

    alignment = min(of(view) for view in (fields.values, fields.rope) if view is not None)
    if layout.scales and fields.scales is not None:
        scale_alignment = of(fields.scales)
        if scale_alignment < min(4, layout.scales.num_bytes):
            return min(alignment, scale_alignment)
    return alignment


def packing_of(pages: list[Tensor]) -> str:
    """See `Combination.packing`."""
    if all(plane.is_contiguous() for plane in pages):
        return "cache"
    return "pages" if all(plane[:1].is_contiguous() for plane in pages) else "strided"
