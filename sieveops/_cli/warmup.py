"""Compiles a model's kernels ahead of serving.

The CUDA kernels among which a batch's shape selects can be listed, so all are compiled. The others, Triton's and the
vendors' are compiled by running each op once in every kind of batch.
"""

import argparse
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import sieveops as so
from sieveops._cli.arguments import device_name, find_device
from sieveops._cli.deployment import Deployment, add_deployment, find_deployment
from sieveops._cli.warmup_steps import StepCalls
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import probe
from sieveops._ops.shift_logits import shift_logits
from sieveops.backends.cuda.backend import CudaBackend
from sieveops.backends.cuda.jit import cubin_for
from sieveops.dispatch import Hardware, backends
from sieveops.ops import localize

# Requests and rows of each, for decode, speculative verify and prefill.
_BATCHES = ((1, 1), (8, 1), (32, 1), (160, 1), (600, 1), (2, 2), (2, 3), (2, 4), (40, 4), (2, 8), (2, 16), (1, 1024))
# Only shapes decide what is compiled, so tables are as wide as in serving while the lengths stay 0.
_CONTEXTS = (4096, 131072)
_NUM_PAGES = 16
_MOST_LOGITS = 1 << 25
_MOST_THREADS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)


def run(args: argparse.Namespace) -> int:
    device, start = find_device(args.device), time.perf_counter()
    layer, used = _Layer(find_deployment(args, device)), Counter[str]()
    _compile_cuda_kernels(probe(device))
    kinds = list(itertools.product(_BATCHES, _CONTEXTS, (False, True)))
    for (requests, rows_each), context, ragged in tqdm(kinds, f"warming up {args.model}", leave=False, disable=None):
        for call in layer.calls(requests, rows_each, context, ragged):
            backend = so.explain(call.func, *call.args, **call.keywords).backend
            if backend != "torch":  # it compiles nothing
                call()
                used[str(backend)] += 1
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    if used:
        calls = ", ".join(f"{count} calls on {backend}" for backend, count in used.items())
        print(f"{args.model} is ready on {device_name(device)}: {calls}, in {time.perf_counter() - start:.0f} s")
    else:
        print(f"nothing to compile: on {device_name(device)}, {args.model} runs on the torch backend")
    return 0


def _compile_cuda_kernels(hardware: Hardware) -> None:
    serving = [each for each in backends().values() if isinstance(each, CudaBackend)]
    specs = list({spec for each in serving if not each.hardware_objections(hardware) for spec in each.variants()})
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        compiled = pool.map(partial(cubin_for, chip=hardware.name), specs)
        list(tqdm(compiled, "compiling CUDA kernels", len(specs), leave=False, disable=None if specs else True))


class _Layer:
    """Small caches in a model's formats, and the calls that an engine makes on them."""

    def __init__(self, deployment: Deployment) -> None:
        self._model, self._device, self._dtype = deployment.model, deployment.device, deployment.dtype
        self._head_counts, self._plain_format = deployment.head_counts, deployment.plain_format
        self._cache, self._index_cache = deployment.latent_cache(_NUM_PAGES), deployment.index_cache(_NUM_PAGES)
        self._extra_cache = deployment.extra_cache(_NUM_PAGES)

    def _floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self._dtype, device=self._device)

    def _ints(self, *shape: int) -> Tensor:
        return self._floats(*shape, dtype=torch.int32)

    def calls(self, requests: int, rows_each: int, context: int, ragged: bool) -> Iterator[partial[Any]]:
        rows, table = requests * rows_each, self._ints(requests, -(-context // self._cache.page_size))
        bounds = torch.arange(0, rows + 1, rows_each, dtype=torch.int32, device=self._device) if ragged else None
        yield from self._storing(rows)
        if rows == 1:
            steps = StepCalls(self._model, self._dtype, self._device)
            yield from steps.of_attention(self._cache, self._extra_cache)
            yield from steps.of_indexer(self._index_cache)
            if self._model.pool_size > 1 or self._model.window:
                yield from steps.of_pools(self._extra_cache, self._index_cache)
                yield from self._pooling(rows)
        yield from self._prefilling(rows, context)
        causal = so.Batch.causal(self._ints(requests), table, cu_seqlens_q=bounds)
        for batch in (causal, so.Batch(self._ints(rows), table, cu_seqlens_q=bounds)):
            yield from self._picking(rows, batch)
            for heads in self._head_counts:
                yield from self._attending(rows, heads, batch)

    def _storing(self, rows: int) -> Iterator[partial[Any]]:
        model = self._model
        for slots in (self._ints(rows), self._ints(rows).long()):
            yield partial(so.store, self._index_cache, self._floats(rows, model.index_dim), slots)
            yield partial(so.store, self._cache, self._floats(rows, model.dim), slots)
            latent, rope = self._floats(rows, model.latent_dim), self._floats(rows, model.rope_dim)
            yield partial(so.store, self._cache, latent, slots, rope=rope)
            yield partial(so.gather, self._cache, slots, dtype=self._dtype)

    def _prefilling(self, rows: int, context: int) -> Iterator[partial[Any]]:
        """What the drop-in modules make of an engine's prefill: packed index keys, and unquantised rows."""
        model, ints = self._model, self._ints(rows)
        if FORMATS["fp8_index_split"].holds(model.index_dim) and rows * context <= _MOST_LOGITS:
            keys = so.PagedCache.zeros("fp8_index_split", 1, 1, dim=model.index_dim, device=self._device)
            batch = so.Batch(ints, starts=ints)
            q = self._floats(rows, model.index_heads, model.index_dim, dtype=torch.int8).view(torch.float8_e4m3fn)
            weights = self._floats(rows, model.index_heads, dtype=torch.float32)
            logits = weights.new_empty(rows, context)
            yield partial(so.indexer_logits, q, weights, keys, batch)
            yield partial(shift_logits, logits, ints, ints, True)
            kept: dict[str, Any] = {"keep_first": model.keep_first, "keep_last": model.keep_last}
            yield partial(so.topk, logits, model.k, lengths=ints, column_starts=ints, **kept)
        cache = so.PagedCache(self._plain_format, self._floats(1, 1, model.dim))
        indices, extras = self._ints(rows, model.attended), dict[str, Any](return_lse=True, return_max=True)
        extras |= {"batch": None, "counts": ints, "value_dim": model.value_dim}
        for heads in self._head_counts:
            yield partial(so.sparse_attention, self._floats(rows, heads, model.dim), cache, indices, 1.0, **extras)

    def _picking(self, rows: int, batch: so.Batch) -> Iterator[partial[Any]]:
        model, stored = self._model, self._index_cache.layout.query_dtype
        q = self._floats(rows, model.index_heads, model.index_dim)
        weights = self._floats(rows, model.index_heads, dtype=torch.float32)
        if stored.itemsize == 1:
            yield from (partial(so.quantize_query, q, each, dtype=stored) for each in (weights, weights.to(q.dtype)))
            q = self._floats(*q.shape, dtype=torch.int8).view(stored)
        for scored in (False, True):
            yield partial(so.indexer_topk, q, weights, self._index_cache, batch, model.k, return_scores=scored)
        for options in self._selections(rows):
            yield partial(so.indexer_topk, q, weights, self._index_cache, batch, model.k, **options)
        if model.attended > model.k:  # its picks are pools
            yield partial(so.expand_blocks, self._ints(rows, model.k), model.pool_size, self._ints(rows), tail=True)
        if rows * batch.width(self._index_cache) <= _MOST_LOGITS:
            for clean in (False, True):
                yield partial(so.indexer_logits, q, weights, self._index_cache, batch, clean=clean)
        positions = self._ints(rows, model.k)
        yield from (partial(so.to_slots, each, batch, self._cache) for each in (positions, positions.long()))
        yield partial(localize, positions, 0, 2, 1)
        yield partial(so.merge_topk, self._ints(2, rows, model.k), self._floats(2, rows, model.k).float(), model.k)
        if model.window:
            yield partial(so.window_indices, self._ints(rows), model.window)

    def _selections(self, rows: int) -> Iterator[dict[str, Any]]:
        model = self._model
        if model.keep_first or model.keep_last:
            yield {"keep_first": model.keep_first, "keep_last": model.keep_last}
        if model.top_blocks:
            yield from ({"top_blocks": model.top_blocks}, {"within": self._ints(rows, model.top_blocks)})

    def _pooling(self, rows: int) -> Iterator[partial[Any]]:
        """A small group and a large one, with gates and bias in the activations' type or in fp32."""
        dtypes = (self._dtype, torch.float32)
        for width, dtype, gate_dtype, bias_dtype in itertools.product((4, 128), dtypes, dtypes, dtypes):
            values, gates = (self._floats(1, self._model.index_dim, dtype=each) for each in (dtype, gate_dtype))
            bias = self._floats(width, self._model.index_dim, dtype=bias_dtype)
            yield partial(so.pool, values, gates, self._ints(rows, width), bias=bias)

    def _attending(self, rows: int, heads: int, batch: so.Batch) -> Iterator[partial[Any]]:
        model, q = self._model, self._floats(rows, heads, self._model.dim)
        indices, extras = self._ints(rows, model.attended), dict[str, Any](value_dim=model.value_dim)
        if model.sink:
            extras["sink"] = self._floats(heads, dtype=torch.float32)
        if model.window:
            extras |= {"extra_cache": self._extra_cache, "extra_indices": indices, "extra_batch": batch}
            indices = self._ints(rows, model.window)
        attend: Callable[..., partial[Any]] = partial(
            partial, so.sparse_attention, cache=self._cache, indices=indices, scale=1.0, **extras
        )
        yield attend(q, batch=None)
        yield attend(q, batch=batch)
        yield attend(q[..., : model.latent_dim], batch=batch, q_rope=q[..., model.latent_dim :])
        yield attend(q, batch=batch, counts=self._ints(rows), return_lse=True)
        if model.window:  # some layers have only the window, and some attend to all of their entries
            yield attend(q, batch=batch, extra_cache=None, extra_indices=None, extra_batch=None)
            yield attend(q, batch=batch, extra_indices=None)
        outs = self._floats(2, rows, heads, model.value_dim)
        yield partial(so.merge_partials, outs, self._floats(2, rows, heads, dtype=torch.float32))
