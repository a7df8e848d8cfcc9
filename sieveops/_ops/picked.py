"""What the training ops share: queries `[T, H, D]`, plain keys `[S, D]`, and indices `[T, K]` that name their rows."""

import torch
from torch import Tensor

from sieveops._data import checks as check
from sieveops._data.tensors import as_int32, unit_stride
from sieveops._dispatch.hardware import Hardware
from sieveops._dispatch.interface import Combination
from sieveops._ops.op import size_class
from sieveops._ops.sample import CONTEXT, Sample, floats, ints


def check_picked(q: Tensor, name: str, keys: Tensor, indices: Tensor) -> tuple[int, int, int]:
    """`name` is that of the keys' argument. Returns T, H and D."""
    rows, heads, dim = check.tensor("q", q, "THD", check.FLOATS)
    if heads == 0 or dim == 0:
        raise ValueError(f"q must have at least one head and one channel, got shape {list(q.shape)}")
    if check.tensor(name, keys, "SD", (q.dtype,), q.device)[1] != dim:
        raise ValueError(f"{name} must be {dim} wide like q, got shape {list(keys.shape)}")
    if check.tensor("indices", indices, "TK", check.INDICES, q.device)[0] != rows:
        raise ValueError(f"indices must have {rows} rows like q, got shape {list(indices.shape)}")
    return rows, heads, dim


def describe_picked(op: str, hardware: Hardware, q: Tensor, indices: Tensor, out_dtype: torch.dtype) -> Combination:
    rows, heads, dim = q.shape
    return Combination(
        op, hardware, q.dtype, out_dtype, heads=heads, dim=dim, k=indices.shape[1], rows=size_class(rows)
    )


def normalize_picked(q: Tensor, keys: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return unit_stride(q), unit_stride(keys), as_int32(indices)


def sample_picked(sample: Sample, name: str) -> dict[str, Tensor]:
    return {
        "q": floats(sample.rows, sample.heads, sample.dim, dtype=torch.bfloat16),
        name: floats(CONTEXT, sample.dim, dtype=torch.bfloat16),
        "indices": ints(sample.rows, sample.k),
    }
