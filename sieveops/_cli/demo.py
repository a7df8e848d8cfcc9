"""Runs one decode step of DeepSeek V3.2's sparse attention on random data, checks it and times it."""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import sieveops as so
from sieveops._cli.arguments import add_device, device_name, find_device
from sieveops._models import MODELS
from sieveops.bench.clock import Clock, GraphClock
from sieveops.conformance import compare

_MODEL = MODELS["deepseek-v3.2"]
_PAGE_SIZE = 64
_SCALE = 192**-0.5  # from the head size before absorption


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        try:
            _demonstrate(device)
        except AssertionError as error:
            print(f"\nFAILED: the result differs from the oracle's. {error}")
            return 1
    return 0


def _demonstrate(device: torch.device) -> None:
    requests, context = (2, 8192) if device.type == "cpu" else (8, 32768)
    formats, pages = so.preferred_formats(device), requests * context // _PAGE_SIZE
    print(f"A DeepSeek V3.2 decode step on {device_name(device)}")
    print(f"{requests} requests of {context} tokens, {_MODEL.heads} heads, k = {_MODEL.k}\n", flush=True)
    torch.manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    table = torch.randperm(pages).view(requests, -1).to(device, torch.int32)
    batch = so.Batch.causal(torch.full((requests,), context, dtype=torch.int32, device=device), table)
    cache = so.PagedCache.zeros(formats.kv, pages, _PAGE_SIZE, device=device)
    index_cache = so.PagedCache.zeros(formats.index, pages, _PAGE_SIZE, device=device)
    slots = torch.arange(cache.num_slots, device=device)
    for each in (cache, index_cache):
        _show(so.store, f"{len(slots)} tokens as {each.format}", each, normal(len(slots), each.dim), slots)

    index_q, weights = normal(requests, _MODEL.index_heads, _MODEL.index_dim), normal(requests, _MODEL.index_heads)
    index_q, weights = _show(so.quantize_query, "the oracle's bytes", index_q, weights, dtype=formats.query_dtype)
    scoring = (index_q, weights, index_cache, batch, _MODEL.k)
    positions = _show(so.indexer_topk, "the oracle's picks, up to near ties", *scoring)
    q = normal(requests, _MODEL.heads, _MODEL.dim)
    _show(so.sparse_attention, "relative error {:.1e} against float64", q, cache, positions, _SCALE, batch=batch)

    def step() -> Tensor:
        return so.sparse_attention(q, cache, so.indexer_topk(*scoring), _SCALE, batch=batch)

    clock = (GraphClock if device.type == "cuda" else Clock)([step], device)
    clock.warm_up()
    time, how = clock.microseconds(), " as a CUDA graph, from a cold L2" if device.type == "cuda" else ""
    print(f"\nindexer_topk + sparse_attention: {f'{time / 1e3:.1f} ms' if time > 1e3 else f'{time:.0f} us'}{how}")


def _show(op: Callable[..., Any], outcome: str, *args: Any, **kwargs: Any) -> Any:
    """Runs an op, holds its result against the oracle, and prints a line."""
    result = op(*args, **kwargs)
    error = 0.0 if result is None else compare.verify(op, result, *args, **kwargs)
    print(f"  {op.__name__:17} {so.explain(op, *args, **kwargs).backend:10} {outcome.format(error)}", flush=True)
    return result
