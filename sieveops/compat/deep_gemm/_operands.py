"""DeepGEMM's queries and keys as the ops take them.

An *MX* operand comes with an int32 for each row, whose byte g is the ue8m0 scale of the 32 channels from 32 g. Its
values are fp8, or FP4 packed two to a byte.
"""

import torch
from torch import Tensor

import sieveops as so
from sieveops._data import checks as check
from sieveops._data.chunks import runs
from sieveops._data.elements import BYTE, E4M3
from sieveops.compat._shared import check_shape

Query = Tensor | tuple[Tensor, Tensor | None]

_SCALE_BYTES = 4
_MX_DIM = 128
_MX_FORMATS = {E4M3: "fp8_index_ue8m0", torch.int8: "fp4_index", BYTE: "fp4_index"}
_MX_PAGE_SIZE = 64
_MOST_DECODED_ROWS = 2048  # bounds the scratch of MX queries, which is 4 bytes a value


def split_query(q: Query) -> tuple[Tensor, Tensor | None]:
    if not isinstance(q, tuple | list):
        return q, None
    if len(q) != 2:
        raise TypeError(f"q must be a tensor or a pair (values, scales or None), got {len(q)} items")
    return q[0], q[1]


def plain_query(values: Tensor, scales: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Queries `[..., H, D]` as `[T, H, D]`, and the weights, which take over any scales."""
    flat = values.flatten(0, -3)
    if scales is None:
        return flat, weights
    format = _mx_format("q[0]", values)
    check.shaped("q[1]", scales, tuple(values.shape[:-1]), (torch.int32,), values.device)
    rows, heads, _ = flat.shape
    check.shaped("weights", weights, (rows, heads), check.FLOATS, values.device)
    if rows * heads == 0:
        return flat.new_empty((rows, heads, _MX_DIM), dtype=E4M3), weights
    # Read as a cache, they need no decoder of their own. One scale a head keeps them on the fp8 tensor cores.
    cache = _mx_pages(format, flat.flatten(0, 1), scales.flatten())
    slots = torch.arange(rows * heads, dtype=torch.int32, device=values.device).view(rows, heads)
    parts = [
        so.quantize_query(so.gather(cache, slots[run], dtype=torch.float32), weights[run])
        for run in runs(rows, _MOST_DECODED_ROWS)
    ]
    if len(parts) == 1:
        return parts[0]
    # Autocast refuses to join fp8.
    return torch.cat([q.view(torch.uint8) for q, _ in parts]).view(E4M3), torch.cat([w for _, w in parts])


def packed_keys(kv: tuple[Tensor, Tensor], width: int) -> so.PagedCache:
    """Key s is slot s. MX keys are copied, since our formats keep their scales in the keys' pages."""
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv must be a pair (keys, scales), got {type(kv).__name__}")
    keys, scales = kv
    num_keys, _ = check_shape("kv[0]", keys, "S", width)
    check.tensor("kv[1]", scales, None, (torch.float32, torch.int32))
    if scales.dtype == torch.float32:
        return so.PagedCache.wrap("fp8_index_split", keys, scales)
    check.shaped("kv[1]", scales, (num_keys,), (torch.int32,), keys.device)
    return _mx_pages(_mx_format("kv[0]", keys), keys, scales)


def paged_keys(kv_cache: Tensor, values: Tensor, scales: Tensor | None) -> so.PagedCache:
    """As in the original, the queries say what the cache holds: MX keys go with MX queries."""
    check_shape("kv_cache", kv_cache, "pages", "page_size", 1, values.shape[-1] + _SCALE_BYTES)
    return so.PagedCache.wrap("fp8_index" if scales is None else _mx_format("q[0]", values), kv_cache)


def _mx_format(name: str, values: Tensor) -> str:
    check.dtype(name, values.dtype, tuple(_MX_FORMATS))
    width = _MX_DIM if values.dtype == E4M3 else _MX_DIM // 2
    if values.shape[-1] != width:
        raise ValueError(
            f"{name} must be {width} wide in {values.dtype} with int32 scales, got shape {list(values.shape)}"
        )
    return _MX_FORMATS[values.dtype]


def _mx_pages(format: str, values: Tensor, scales: Tensor) -> so.PagedCache:
    padding = -values.shape[0] % _MX_PAGE_SIZE
    sections = [values.view(BYTE), scales.reshape(-1, 1).contiguous().view(BYTE)]
    if padding:
        sections = [torch.nn.functional.pad(each, (0, 0, 0, padding)) for each in sections]
    pages = torch.cat([each.reshape(-1, _MX_PAGE_SIZE * each.shape[1]) for each in sections], 1)
    return so.PagedCache(format, pages, page_size=_MX_PAGE_SIZE)
