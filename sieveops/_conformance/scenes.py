"""Builds caches and batches the way engines hold them. Whatever a call should not read is NaN."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from sieveops._conformance.buffers import NAN_BYTE
from sieveops._conformance.oracles.stored_bytes import write_rows
from sieveops._conformance.trial import Trial
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops.conformance import oracle

INT32_MAX = 2**31 - 1
INDEX_FORMATS = tuple(name for name, format in FORMATS.items() if format.role == "index")
PLAIN_FORMATS = tuple(name for name, spec in FORMATS.items() if not spec.dims)
KV_FORMATS = tuple(name for name in FORMATS if name not in INDEX_FORMATS)
HOLDINGS = ("head_axis", "by_token", "by_page", "padded_pages", "layered", "misaligned", "spaced_tokens", "typed")
_FILL_CHUNK = 1 << 23


class Scene(NamedTuple):
    cache: PagedCache
    batch: Batch
    lengths: Tensor  # of each row, as the ops must derive them
    last_rows: Batch  # one row for each request, which sees all of its tokens

    @property
    def num_rows(self) -> int:
        return len(self.lengths)


def can_hold(format: str, held: str) -> bool:
    if held in ("by_page", "padded_pages"):
        return format not in PLAIN_FORMATS  # whose width a flat page would hide
    return held != "spaced_tokens" or not FORMATS[format].layout(128).planar


def empty_cache(
    t: Trial, format: str, num_pages: int, page_size: int, dim: int | None = None, held: str = "plain"
) -> PagedCache:
    """A cache of 0xFF bytes inside a guard buffer, its planes shaped as `held` says."""
    template = PagedCache.zeros(format, 1, page_size, dim=dim or (*FORMATS[format].dims, 576)[0])
    planes = [
        t.floats([0.125]) if plane.dim() == 1 else _empty_plane(t, plane, num_pages, held) for plane in template.planes
    ]
    if held == "typed" and planes[0].dtype == torch.uint8:
        planes[0] = planes[0].view(torch.int8 if format.startswith("int8") else E4M3)
    return PagedCache(format, *planes, page_size=page_size)


def _empty_plane(t: Trial, template: Tensor, num_pages: int, held: str) -> Tensor:
    page_size, width, dtype = template.shape[1], template[0, 0].numel(), template.dtype

    def allocate(*shape: int) -> Tensor:
        first = t.guard_bytes + dtype.itemsize * (held == "misaligned")
        size = math.prod(shape) * dtype.itemsize
        raw = torch.full((first + size + t.guard_bytes,), NAN_BYTE, dtype=torch.uint8, device=t.home)
        return raw[first : first + size].view(dtype).view(shape)

    if held == "head_axis":
        return allocate(num_pages, page_size, 1, width)
    if held == "by_token":
        return allocate(num_pages * page_size, *template.shape[2:])
    if held == "by_page" or (held == "padded_pages" and page_size == 1):
        return allocate(num_pages, page_size * width)
    if held == "padded_pages":
        # A multiple of 576 is what FlashMLA asks of planar pages.
        return allocate(num_pages, (page_size * width // 576 + 1) * 576)
    if held == "layered":
        return allocate(num_pages, 3, *template.shape[1:])[:, 1]
    if held == "spaced_tokens":
        return allocate(num_pages, page_size, width + 16)[..., :width]
    return allocate(num_pages, *template.shape[1:])


def random_rows(t: Trial, count: int, dim: int, magnitude: float = 1.0) -> Tensor:
    """Rows whose groups of 32 differ in size, so that a scale from the wrong token or group shows."""
    sizes = (t.uniform(count, 1) + t.uniform(count, -(-dim // 32)) * 2 - 1.75).exp2()
    return t.normal(count, dim) * sizes.repeat_interleave(32, 1)[:, :dim] * magnitude


def fill(
    t: Trial, cache: PagedCache, slots: Tensor, magnitude: float = 1.0, *, any_scales: bool = False, width: int = 0
) -> None:
    """Writes random rows at `slots`. With `any_scales` the scales are not powers of two, where a format allows that."""
    if cache.format == "fp8":
        cache.planes[1].fill_(2.0 ** round(math.log2(magnitude / 16)) * (1.3 if any_scales else 1))
    for part in slots[slots >= 0].unique().split(max(_FILL_CHUNK // cache.dim, 1)):
        write_rows(cache, random_rows(t, len(part), width or cache.dim, magnitude), part, power_of_two=not any_scales)


def fill_seen(t: Trial, scene: Scene, magnitude: float = 1.0, *, any_scales: bool = False, width: int = 0) -> None:
    """Writes every token that some row sees."""
    lengths, batch = scene.last_rows.lengths, scene.last_rows
    longest = int(lengths.max().clamp(min=0)) if len(lengths) else 0
    slots = oracle.to_slots(t.arange(longest).expand(len(lengths), longest), batch, scene.cache)
    fill(t, scene.cache, slots, magnitude, any_scales=any_scales, width=width)


def empty_scene(
    t: Trial,
    format: str,
    lengths: Sequence[int],
    rows: int | Sequence[int] = 1,
    *,
    kind: str = "causal",
    page_size: int = 64,
    dim: int | None = None,
    held: str = "plain",
    padding: int = 0,
    ratio: int = 1,
    capacity: int = 0,
    max_length: int | None = None,
    spare_pages: int = 2,
) -> Scene:
    """Requests of these `lengths`, which include their new `rows`, in shuffled pages of an unwritten cache.

    Args:
        rows: a number for a uniform batch, or one for each request for a ragged batch, which `padding` rows follow.
        kind: "causal"; "paged", which spells each row's length out; or "packed".
        ratio: how many tokens are compressed into one entry.
        capacity: the least that the block table can hold.
    """
    counts = [rows] * len(lengths) if isinstance(rows, int) else list(rows)
    row_lengths = [(length - n + j + 1) // ratio for length, n in zip(lengths, counts, strict=True) for j in range(n)]
    bounds = None if isinstance(rows, int) else t.ints([0, *accumulate(counts)])
    spelled = t.ints(row_lengths + [7] * padding)
    entries = [max(length, 0) // ratio for length in lengths]
    if kind == "packed":
        offsets = [0, *accumulate(entry + 3 for entry in entries)]
        cache = empty_cache(t, format, offsets[-1] // page_size + spare_pages, page_size, dim, held)
        starts = t.ints([offset for offset, n in zip(offsets, counts, strict=False) for _ in range(n)] + [0] * padding)
        bound = max(*entries, capacity, 0) if max_length is None else max_length
        batch = Batch(spelled, cu_seqlens_q=bounds if padding else None, starts=starts, max_length=bound)
        last_rows = Batch(t.ints(entries), starts=t.ints(offsets[:-1]), max_length=bound)
    else:
        table, num_pages = _block_table(t, entries, page_size, capacity, spare_pages)
        cache = empty_cache(t, format, num_pages, page_size, dim, held)
        last_rows = Batch(t.ints(entries), table, max_length=max_length)
        if kind == "causal":
            seq_lens = t.ints(list(lengths))
            batch = Batch.causal(seq_lens, table, cu_seqlens_q=bounds, compress_ratio=ratio, max_length=max_length)
        else:
            batch = Batch(spelled, table, cu_seqlens_q=bounds, max_length=max_length)
    return Scene(cache, batch, t.ints(row_lengths + [0] * padding).clamp(0, max_length), last_rows)


def _block_table(t: Trial, entries: list[int], page_size: int, capacity: int, spare: int) -> tuple[Tensor, int]:
    """Page 0, which careless kernels read in place of a bad page, is never in use. Unused entries hold garbage."""
    needs = [-(-entry // page_size) for entry in entries]
    width = max([*needs, -(-capacity // page_size), 1])
    num_pages = sum(needs) + spare
    table = t.among([0, -1, num_pages, INT32_MAX, -INT32_MAX], len(needs), width).int()
    table[t.arange(width) < t.ints(needs)[:, None]] = t.permutation(num_pages - 1)[: sum(needs)] + 1
    return table, num_pages


def garbage(t: Trial, tensor: Tensor, share: float = 0.3, limit: int = 0) -> Tensor:
    """The indices with a share of them made negative or at least `limit`; if int64, some that wrap into range."""
    values = [-1, -1, -2, -64, -INT32_MAX - 1, INT32_MAX, INT32_MAX - 63, 2**30, 2**26 + 1]
    if limit:
        values += [limit, limit + 1]
    if tensor.dtype == torch.int64:
        values += [2**32, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]
    return tensor.where(t.uniform(*tensor.shape) >= share, t.among(values, *tensor.shape).to(tensor.dtype))


def spread_lengths(t: Trial, count: int, longest: int) -> list[int]:
    """Uneven lengths, of which the first is the longest."""
    return [longest] + [int(longest * t.random.random() ** 2) for _ in range(count - 1)]
