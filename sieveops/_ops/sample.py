"""What an op makes its sample call of: a decode step's tensors, holding no memory, for asking about any chip."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.formats import FORMATS
from sieveops._models import MODELS
from sieveops._preferred import preferred_on

MODEL = MODELS["deepseek-v3.2"]
CONTEXT = 32768
RANKS = 8


@dataclass(frozen=True)
class Shape:
    """What is left None follows DeepSeek V3.2 and the chip's preferred formats."""

    format: str | None = None
    heads: int | None = None
    dim: int | None = None
    page_size: int = 64
    k: int = MODEL.k
    rows: int = 8


def ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def floats(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Sample:
    """A `Shape` with its gaps filled, for the indexer's side of a layer or for attention's."""

    def __init__(self, shape: Shape, chip: str, is_index: bool) -> None:
        self.shape, self.rows, self.k, self.preferred = shape, shape.rows, shape.k, preferred_on(chip)
        self.heads = shape.heads or (MODEL.index_heads if is_index else MODEL.heads)
        self._format = shape.format or (self.preferred.index if is_index else self.preferred.kv)
        self.dim = shape.dim or (*FORMATS[self._format].dims, MODEL.index_dim if is_index else MODEL.dim)[0]
        self._pages = -(-CONTEXT // shape.page_size)

    @cached_property
    def cache(self) -> PagedCache:
        dim = FORMATS[self._format].dim_for(self.dim)
        return PagedCache.zeros(self._format, self._pages, self.shape.page_size, dim=dim, device="meta")

    @property
    def batch(self) -> Batch:
        return Batch.causal(ints(self.rows), ints(self.rows, self._pages))

    @property
    def activation_dtype(self) -> torch.dtype:
        stored = self.cache.layout.values.dtype
        return stored if stored.itemsize > 1 else torch.bfloat16

    @property
    def index_query_dtype(self) -> torch.dtype:
        return self.cache.layout.query_dtype
