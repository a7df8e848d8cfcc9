"""The oracle's own reading of the cache formats. It shares no table and no code with the backends, on purpose."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._data.cache import PagedCache

E4M3 = torch.float8_e4m3fn
E2M1 = torch.float4_e2m1fn_x2  # only a name here, as PyTorch converts nothing to it
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Part:
    """One kind of element of every token: a `[pages, page_size, n]` view of a plane, and what its bytes mean."""

    view: Tensor
    dtype: torch.dtype

    def read(self, slots: Tensor) -> Tensor:
        page_size = self.view.shape[1]
        raw = self.view[slots // page_size, slots % page_size].contiguous()
        if self.dtype == E2M1:
            codes = torch.stack([raw % 16, raw // 16], 2).flatten(1).long()
            return _e2m1_values(raw.device)[codes % 8].double() * torch.where(codes < 8, 1, -1)
        typed = raw.flatten().view(self.dtype).view(len(slots), self.count)
        if self.dtype == torch.uint8:  # ue8m0, built from bits because `exp2` need not be exact
            return ((typed.long() + (1023 - 127)) << 52).view(torch.float64)
        return typed.float().double()

    def write(self, slots: Tensor, numbers: Tensor) -> None:
        page_size = self.view.shape[1]
        if self.dtype == torch.uint8:
            numbers = (numbers.double().view(torch.int64) >> 52) - (1023 - 127)
        if self.dtype == E2M1:
            codes = torch.bucketize(numbers.float().abs(), _e2m1_values(numbers.device)) + 8 * numbers.signbit()
            raw = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        else:
            raw = numbers.float().to(self.dtype).contiguous().flatten().view(self.view.dtype)
        self.view[slots // page_size, slots % page_size] = raw.view(len(slots), self.view.shape[2])

    @property
    def count(self) -> int:
        num_bytes = self.view.shape[2] * self.view.dtype.itemsize
        return 2 * num_bytes if self.dtype == E2M1 else num_bytes // self.dtype.itemsize


def _e2m1_values(device: torch.device) -> Tensor:
    return torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=device)


class Parts(NamedTuple):
    values: Part
    scales: Part | None = None
    rope: Part | None = None
    padding: Tensor | None = None


def parts_of(cache: PagedCache) -> Parts:
    name, dim = cache.format, cache.dim
    if name in _PLAIN:
        return Parts(Part(_pages(cache, 0, dim), _PLAIN[name]))
    if name in ("bf16_split", "fp16_split"):
        dtype = _PLAIN[name[:4]]
        return Parts(Part(_pages(cache, 0, 512), dtype), rope=Part(_pages(cache, 1, 64), dtype))
    if name == "fp8":
        scale = cache.planes[1].view(1, 1, 1).expand(cache.num_pages, cache.page_size, 1)
        return Parts(Part(_pages(cache, 0, dim), E4M3), Part(scale, torch.float32))
    if name == "fp8_ds_mla":
        values, scales, rope = _pages(cache, 0, 656).split([512, 16, 128], 2)
        return Parts(Part(values, E4M3), Part(scales, torch.float32), Part(rope, torch.bfloat16))
    if name == "fp8_ds_mla_nope":
        values, scales = _pages(cache, 0, 528).split([512, 16], 2)
        return Parts(Part(values, E4M3), Part(scales, torch.float32))
    if name in ("fp8_ascend_mla", "int8_ascend_mla"):
        values, rope, scales = _pages(cache, 0, 656).split([512, 128, 16], 2)
        dtype = E4M3 if name == "fp8_ascend_mla" else torch.int8
        return Parts(Part(values, dtype), Part(scales, torch.float32), Part(rope, torch.bfloat16))
    if name == "fp8_ds_v4":
        head, tail = _planar(cache, 576, 8)
        rope = Part(head[..., 448:], torch.bfloat16)
        return Parts(Part(head[..., :448], E4M3), Part(tail[..., :7], torch.uint8), rope, tail[..., 7:])
    if name in ("fp8_index", "fp8_index_ue8m0"):
        values, scales = _planar(cache, dim, 4)
        return Parts(Part(values, E4M3), Part(scales, torch.float32 if name == "fp8_index" else torch.uint8))
    if name in ("fp8_index_split", "int8_index_split"):
        dtype, scale_dtype = (E4M3, torch.float32) if name == "fp8_index_split" else (torch.int8, torch.float16)
        scales = _pages(cache, 1, scale_dtype.itemsize // cache.planes[1].dtype.itemsize)
        return Parts(Part(_pages(cache, 0, dim), dtype), Part(scales, scale_dtype))
    if name == "fp8_ds_v41":
        values, scales = _pages(cache, 0, 528).split([512, 16], 2)
        return Parts(Part(values, E4M3), Part(scales, torch.uint8))
    if name == "fp4_ds_v41":
        values, scales = _pages(cache, 0, 288).split([256, 32], 2)
        return Parts(Part(values, E2M1), Part(scales, E4M3))
    if name == "fp4_index":
        values, scales = _planar(cache, 64, 4)
        return Parts(Part(values, E2M1), Part(scales, torch.uint8))
    raise ValueError(f"the oracle does not know the format {name!r}")


def _pages(cache: PagedCache, index: int, width: int) -> Tensor:
    plane = cache.planes[index].detach()
    if plane.dtype.itemsize == 1:
        plane = plane.view(torch.uint8)
    if plane.numel() != cache.num_slots * width:  # flat by page, and padded
        plane = plane.squeeze(tuple(range(1, plane.dim())))[:, : cache.page_size * width]
    return plane.view(cache.num_pages, cache.page_size, width)


def _planar(cache: PagedCache, first: int, second: int) -> tuple[Tensor, Tensor]:
    size = cache.page_size
    flat = _pages(cache, 0, first + second).view(cache.num_pages, size * (first + second))
    head, tail = flat.split([size * first, size * second], 1)
    return head.unflatten(1, (size, first)), tail.unflatten(1, (size, second))


def read_rows(cache: PagedCache, slots: Tensor, scale_dtype: torch.dtype = torch.float64) -> Tensor:
    """The float64 rows at `slots`, of any shape, with zeros outside the cache. Scales are rounded to `scale_dtype`."""
    parts = parts_of(cache)
    inside = (slots >= 0) & (slots < cache.num_slots)
    wanted, where = slots.long().where(inside, -1).unique(return_inverse=True)
    real = wanted[wanted >= 0]
    rows = parts.values.read(real)
    if parts.scales:
        scales = parts.scales.read(real).to(scale_dtype).double()
        rows = rows * scales.repeat_interleave(parts.values.count // parts.scales.count, 1)
    if parts.rope:
        rows = torch.cat([rows, parts.rope.read(real)], 1)
    return torch.cat([rows.new_zeros(len(wanted) - len(real), cache.dim), rows])[where]


def write_rows(cache: PagedCache, rows: Tensor, slots: Tensor, *, power_of_two: bool = True) -> None:
    """Quantises `rows` into the cache. Without `power_of_two` fp32 scales are plain amax / 448, as SGLang's are."""
    parts = parts_of(cache)
    inside = (slots >= 0) & (slots < cache.num_slots)
    rows, slots = rows[inside].double(), slots[inside].long()
    rows = torch.nn.functional.pad(rows, (0, cache.dim - rows.shape[1]))
    values, rope = rows[:, : parts.values.count], rows[:, parts.values.count :]
    if parts.rope:
        parts.rope.write(slots, rope)
    if parts.padding is not None:
        parts.padding[slots // cache.page_size, slots % cache.page_size] = 0
    if parts.scales:
        scales = scales_for(cache, values, power_of_two=power_of_two)
        divisors = scales.where(scales > 0, 1).repeat_interleave(parts.values.count // parts.scales.count, 1)
        values = quantize(values, divisors, parts.values.dtype)
        if cache.format != "fp8":
            parts.scales.write(slots, scales)
    parts.values.write(slots, values)


def copy_rows(cache: PagedCache, source: PagedCache, slots: Tensor) -> None:
    """Copies the values, scales and rope at `slots` from a cache of the same shape."""
    slots = slots[(slots >= 0) & (slots < cache.num_slots)].long()
    place = slots // cache.page_size, slots % cache.page_size
    for name in ("values", "rope") if cache.format == "fp8" else ("values", "rope", "scales"):
        if part := getattr(parts_of(cache), name):
            part.view[place] = getattr(parts_of(source), name).view[place]


def scales_for(cache: PagedCache, values: Tensor, *, power_of_two: bool = True) -> Tensor:
    """The scales `[N, scales a token]` under which the cache holds the scaled part of N rows."""
    parts = parts_of(cache)
    assert parts.scales is not None
    if cache.format == "fp8":
        return cache.planes[1].double().view(1, 1).expand(len(values), 1)
    num_groups = 1 if cache.format == "fp8_index_ue8m0" else parts.scales.count
    groups = values.unflatten(1, (num_groups, parts.values.count // num_groups))
    scales = scale_of(groups, parts.values.dtype, parts.scales.dtype)
    if not power_of_two and parts.values.dtype == E4M3 and parts.scales.dtype == torch.float32:
        scales = (groups.abs().amax(-1, keepdim=True) / 448).float().double()
    return scales[..., 0].expand(len(values), parts.scales.count)


def scale_of(groups: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype = torch.float32) -> Tensor:
    """The writers' scale for each group along the last axis, as stored."""
    amax = groups.abs().amax(-1, keepdim=True).float().double()
    if dtype == E2M1 and scale_dtype == E4M3:
        return (amax / torch.full_like(amax, 6)).float().clamp(2**-9, 448).to(E4M3).float().double()
    if dtype == E2M1:
        amax = amax.clamp(min=6 * 2.0**-126)
        fraction, _ = torch.frexp(amax)  # as below, with 6 = 0.75 * 2^3
        return amax / fraction / torch.where(fraction > 0.75, 4, 8)
    amax = amax.float().clamp(min=1e-4).double()
    if dtype == torch.int8:
        return (amax / torch.full_like(amax, 127)).float().to(scale_dtype).double()
    # amax = fraction * 2^e and 448 = 0.875 * 2^9, so the scale is 2^(e - 9), or twice that above the boundary.
    fraction, _ = torch.frexp(amax)
    return amax / fraction / torch.where(fraction > 0.875, 256, 512)


def quantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Divides in fp32, rounds to nearest even and clamps. e2m1 comes as its values in fp32."""
    quotients = (values / scales).float()
    if dtype == E2M1:
        ladder, magnitudes = _e2m1_values(values.device), quotients.abs().contiguous()
        down, up = (torch.bucketize(magnitudes, (ladder[1:] + ladder[:-1]) / 2, right=side) for side in (False, True))
        return ladder[down.where(down % 2 == 0, up)].copysign(quotients)
    if dtype == torch.int8:
        return quotients.round().clamp(-127, 127).to(dtype)
    return quotients.clamp(-448, 448).to(dtype)
