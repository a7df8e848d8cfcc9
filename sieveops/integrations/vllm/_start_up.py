"""Compiles the kernels before the first request, and logs who runs them."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakSet

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import max_decode_query_len

import sieveops as so
from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._layer import SparseLayer
from sieveops.integrations.vllm._step import Step

# Only loggers under `vllm` reach vLLM's log.
_log = init_logger("vllm.sieveops")
_started: WeakSet[SparseLayer] = WeakSet()


@torch.inference_mode()
def start_up(layers: Sequence[SparseLayer]) -> None:
    """For all of a worker's layers. Every rank must call it, as a rehearsal has collectives."""
    if _started.issuperset(layers):
        return
    _started.update(layers)
    # One layer stands for all with its kind of cache, and one with an indexer makes every call that the others make.
    indexers_last = sorted(layers, key=lambda layer: layer.indexer is not None)
    kinds = {(layer.mla.impl.format, layer.mla.impl.dcp_world_size): layer for layer in indexers_last}
    start, backend_of = time.perf_counter(), list[tuple[str, str | None]]()
    for layer in kinds.values():
        backend_of += _backends(layer).items()
        if layer.mla.W_UV.device.type != "cpu":  # where nothing is compiled
            for step in every_step(layer.config, layer.mla.topk_indices_buffer.shape[1], layer.empty_step):
                layer.rehearse(step)
    _log.info_once(f"{VLLM.start_up_line(backend_of)} (warmed up in {time.perf_counter() - start:.0f} s)")


def _backends(layer: SparseLayer) -> dict[str, str | None]:
    """Who runs the main ops of a decode step."""
    mla, indexer = layer.mla, layer.indexer
    latents, index = layer.stand_ins(layer.empty_step(1, 1, 1, 1), indexer is not None)
    batch, picks, zeros = latents.step.batch_for(1), mla.topk_indices_buffer[:1], mla.W_UV.new_zeros
    norm, q = so.Norm(), zeros(1, mla.num_heads * mla.impl.dcp_world_size, mla.head_size)
    chosen = {
        "transform": so.explain(so.transform, zeros(1, mla.q_lora_rank), norm=norm),
        "store": so.explain(so.store, latents.cache, zeros(1, mla.head_size), latents.slots, norm=norm),
    }
    if index is not None:
        scoring = zeros(1, indexer.n_head, indexer.head_dim), zeros(1, indexer.n_head).float()
        if index.cache.format == "fp8_index":
            scoring = scoring[0].to(torch.float8_e4m3fn), scoring[1]
        chosen["indexer_topk"] = so.explain(so.indexer_topk, *scoring, index.cache, batch, picks.shape[1])
    chosen["sparse_attention"] = so.explain(so.sparse_attention, q, latents.cache, picks, mla.scale, batch=batch)
    return {op: explanation.backend for op, explanation in chosen.items()}


def every_step(config: VllmConfig, k: int, empty_step: Callable[[int, int, int, int], Step]) -> Iterator[Step]:
    """Steps of every kind and size that the scheduler can make, since only shapes decide which kernels run."""
    scheduler, longest = config.scheduler_config, config.model_config.max_model_len
    most_tokens, decode_rows = scheduler.max_num_batched_tokens, max_decode_query_len(config)
    contexts = {min(k * 4**power, longest) for power in range(6)} | {longest}
    for context in sorted(contexts):
        for requests, rows in itertools.product(_sizes(scheduler.max_num_seqs), range(1, decode_rows + 1)):
            if requests * rows <= most_tokens:
                yield empty_step(requests, requests * rows, rows, context)
        for tokens in _sizes(most_tokens):
            yield empty_step(1, tokens, tokens, context)
            for requests in sorted({1, min(2, tokens), min(scheduler.max_num_seqs, tokens)}):
                step = empty_step(requests, tokens, tokens, context)
                step.uniform = None
                yield step


def _sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    return sorted({min(first << power, most) for first in (1, 3) for power in range(most.bit_length() + 1)})
