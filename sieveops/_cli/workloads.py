"""Random calls at a model's shapes, on which `sieveops tune` times and checks each kernel."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sieveops as so
from sieveops._cli.deployment import Deployment
from sieveops._cli.models import extra_format
from sieveops._data.chunks import runs

_LATENT_TOKENS, _INDEX_TOKENS = 1 << 18, 1 << 20  # more than L2 holds
_STORED_AT_ONCE = 1 << 16
_CONTEXT = 16384
_ATTENDING_ROWS = (8, 32, 128, 512)
# Requests, and rows of each.
_DECODE_BATCHES = ((8, 1), (32, 1), (64, 1))
_PREFILL_BATCHES = ((32, 4), (1, 512))


class Workload(NamedTuple):
    """Calls of one op, by their arguments, that all run the same kernel."""

    kind: str  # "attention", "decode" or "prefill"
    op: Callable[..., Any]
    calls: list[dict[str, Any]]


def workloads(deployment: Deployment) -> Iterator[Workload]:
    draw = _Draw(deployment)
    keys = draw.filled(deployment.index_cache, _INDEX_TOKENS)
    for kind, batches in (("decode", _DECODE_BATCHES), ("prefill", _PREFILL_BATCHES)):
        yield Workload(kind, so.indexer_logits, [draw.scoring(keys, *batch) for batch in batches])
    latent = deployment.latent_format
    caches = {extra_format(latent): deployment.extra_cache, latent: deployment.latent_cache}
    for new_cache in caches.values():
        cache = draw.filled(new_cache, _LATENT_TOKENS)
        for heads in dict.fromkeys(deployment.head_counts):
            calls = [draw.attending(cache, rows, heads) for rows in _ATTENDING_ROWS]
            yield Workload("attention", so.sparse_attention, calls)


class _Draw:
    """Lengths end inside tiles, and some indices are -1, so that a check meets the kernels' edges."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._model = deployment, deployment.model
        self._where: dict[str, Any] = {"device": deployment.device}
        self._where["generator"] = torch.Generator(deployment.device).manual_seed(0)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._deployment.dtype, **self._where)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.int32, **self._where)

    def filled(self, new_cache: Callable[[int], so.PagedCache], tokens: int) -> so.PagedCache:
        cache = new_cache(-(-tokens // self._deployment.page_size))
        for run in runs(cache.num_slots, _STORED_AT_ONCE):
            slots = torch.arange(run.start, run.stop, device=cache.device)
            so.store(cache, self._normal(len(slots), cache.dim), slots, backend="torch")
        return cache

    def scoring(self, keys: so.PagedCache, requests: int, rows_each: int) -> dict[str, Any]:
        shape, dtype = (requests * rows_each, self._model.index_heads), keys.layout.query_dtype
        q, weights = self._normal(*shape, self._model.index_dim), self._normal(*shape).float()
        if dtype.itemsize == 1:
            q, weights = so.quantize_query(q, weights, dtype=dtype, backend="torch")
        table = self._integers(0, keys.num_pages, requests, -(-_CONTEXT // keys.page_size))
        batch = so.Batch.causal(self._integers(_CONTEXT * 7 // 8, _CONTEXT, requests), table)
        return {"q": q, "weights": weights, "cache": keys, "batch": batch}

    def attending(self, cache: so.PagedCache, rows: int, heads: int) -> dict[str, Any]:
        model = self._model
        slots = self._integers(-cache.num_slots // 64, cache.num_slots, rows, model.attended).clamp_(min=-1)
        keys = {"cache": cache, "indices": slots, "batch": None, "value_dim": model.value_dim}
        return {"q": self._normal(rows, heads, model.dim), **keys, "scale": 2 * model.dim**-0.5}
