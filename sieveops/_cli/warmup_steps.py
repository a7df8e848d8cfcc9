"""The calls in which a model normalises and rotates. Their kernels are compiled for each geometry and set of types."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops._data.elements import MX_GROUP
from sieveops._models import Model

_QUERY_RANKS = (1024, 1280, 1536, 2048)  # of the published models


class StepCalls:
    """Engines differ in the Hadamard transform, and in whether tables and weights are fp32, so each way is here."""

    def __init__(self, model: Model, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._dtypes, self._ints = (dtype, torch.float32), self._zeros(1, dtype=torch.int32)

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self._dtype, device=self._device)

    def _rotary(self, dtype: torch.dtype, **options: Any) -> so.Rotary:
        return so.Rotary(self._zeros(1, self._model.rope_dim, dtype=dtype), self._ints, **options)

    def of_attention(self, cache: so.PagedCache, extra_cache: so.PagedCache) -> Iterator[partial[Any]]:
        model = self._model
        for width in (*_QUERY_RANKS, model.value_dim):
            yield partial(so.transform, self._zeros(1, width), norm=so.Norm(self._zeros(width)))
        row, norm = self._zeros(1, model.dim), so.Norm(self._zeros(model.value_dim))
        latent, rope = row.tensor_split([model.latent_dim], 1)
        for rotary in map(self._rotary, self._dtypes):
            yield partial(so.store, cache, row, self._ints, norm=norm, rotary=rotary)
            yield partial(so.store, cache, latent, self._ints, rope=rope, norm=norm, rotary=rotary)
            if model.window:
                yield partial(so.store, extra_cache, row, self._ints, rotary=rotary)
                yield partial(so.transform, row[None], norm=so.Norm(), rotary=rotary)
                yield partial(so.transform, row[None], rotary=rotary)
            if model.rope_dim:  # all that a rotation in place touches, too
                yield partial(so.transform, rope[None], rotary=rotary)

    def of_indexer(self, cache: so.PagedCache) -> Iterator[partial[Any]]:
        model, key, dtype = self._model, self._zeros(1, self._model.index_dim), cache.layout.query_dtype
        if model.rope_dim > model.index_dim:
            return
        options = {"offset": None if model.index_pairs == "last" else 0, "interleaved": model.index_pairs != "halves"}
        fp4 = (bool(model.top_blocks) or cache.format == "fp4_index") and model.index_dim % MX_GROUP == 0
        hadamards = (False, True) if model.index_dim.bit_count() == 1 else (False,)
        for table_dtype, weight_dtype, hadamard in product(self._dtypes, self._dtypes, hadamards):
            steps: dict[str, Any] = {"rotary": self._rotary(table_dtype, **options), "hadamard": hadamard}
            weight = self._zeros(model.index_dim, dtype=weight_dtype)
            norm = so.Norm(weight) if model.window else so.Norm(weight, weight, center=True)
            yield partial(so.store, cache, key, self._ints, norm=norm, **steps)
            if dtype.itemsize == 1:
                yield partial(so.quantize_query, key[None], weight[None, :1], dtype=dtype, fp4=fp4, **steps)

    def of_pools(self, entries: so.PagedCache, index_cache: so.PagedCache) -> Iterator[partial[Any]]:
        """An engine keeps each token's values and gates in fp32 until its pool is finished, and pools them in fp32."""
        model, pooled = self._model, partial(self._zeros, 1, dtype=torch.float32)

        def recent(width: int) -> so.PagedCache:
            return so.PagedCache("fp32", pooled(1, width))

        if model.window:
            for width in (4 * model.index_dim, 2 * model.dim, 4 * model.dim):
                yield partial(so.store, recent(width), pooled(width), self._ints)
            for cache, dtype in product((entries, index_cache), self._dtypes):
                if model.rope_dim <= cache.dim:
                    norm, rotary = so.Norm(self._zeros(cache.dim)), self._rotary(dtype)
                    yield partial(so.store, cache, pooled(cache.dim), self._ints, norm=norm, rotary=rotary)
            return
        key, hadamard = self._zeros(1, model.index_dim), model.index_dim.bit_count() == 1
        for weight in (self._zeros(model.index_dim, dtype=dtype) for dtype in self._dtypes):
            norm = so.Norm(weight, weight, center=True)
            yield partial(so.store, recent(2 * model.index_dim), key, self._ints, rope=key, norm=norm)
        yield partial(so.store, index_cache, pooled(model.index_dim), self._ints, hadamard=hadamard)
