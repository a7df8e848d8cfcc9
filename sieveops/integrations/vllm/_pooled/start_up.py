"""Compiles these models' kernels before the first request, and logs who runs them."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from vllm.logger import init_logger

import sieveops as so
from sieveops.integrations.vllm._engine import VLLM
from sieveops.integrations.vllm._pooled.forward_pass import Pass, empty_pass, empty_step
from sieveops.integrations.vllm._pooled.layer import PooledLayer
from sieveops.integrations.vllm._start_up import every_step

_log = init_logger("vllm.sieveops")
_started: WeakSet[PooledLayer] = WeakSet()


@torch.inference_mode()
def start_up(layers: Sequence[PooledLayer]) -> None:
    """For all of a worker's layers, in order. Every rank must call it, as a rehearsal has collectives."""
    if _started.issuperset(layers):
        return
    _started.update(layers)
    start, device = time.perf_counter(), layers[0].picks.device
    now = empty_pass(empty_step(layers[0].vllm_config, device, 1, 1, 1, 1))
    calls = [call for layer in _one_of_each_kind(layers) for call in _main_calls(layer, now)]
    backend_of = [(each.func.__name__, so.explain(each.func, *each.args, **each.keywords).backend) for each in calls]
    if device.type != "cpu":  # where nothing is compiled
        warm_up(layers)
    _log.info_once(f"{VLLM.start_up_line(backend_of)} (warmed up in {time.perf_counter() - start:.0f} s)")


def warm_up(layers: Sequence[PooledLayer]) -> None:
    config, picks, kinds = layers[0].vllm_config, layers[0].picks, _one_of_each_kind(layers)
    for now in map(empty_pass, every_step(config, picks.shape[1], partial(empty_step, config, picks.device))):
        for layer in kinds:
            _rehearse(layer, now)


def _one_of_each_kind(layers: Sequence[PooledLayer]) -> list[PooledLayer]:
    """In the order in which the kinds first come, so that a layer finds what earlier ones hand on."""
    return list({layer.kind: layer for layer in layers}.values())


def _rehearse(layer: PooledLayer, now: Pass) -> tuple[Tensor, Tensor, Any, Any]:
    """Returns the positions, the queries, and any index queries and their weights."""
    model, zeros = layer.vllm_config.model_config, layer.picks.new_zeros
    positions = zeros(now.num_rows, dtype=torch.int64)
    hidden_states = zeros(now.num_rows, model.hf_text_config.hidden_size, dtype=model.dtype)
    q, index_q, weights = layer.prepare(now, positions, hidden_states)
    layer.finish(now, positions, q, index_q, weights, torch.empty_like(q))
    return positions, q, index_q, weights


def _main_calls(layer: PooledLayer, now: Pass) -> Iterator[partial[Any]]:
    positions, q, index_q, weights = _rehearse(layer, now)
    tokens, row = now[layer.tokens], q[:, 0]
    yield partial(so.transform, row, norm=so.Norm())
    yield partial(so.store, tokens.cache, row, tokens.slots, norm=so.Norm())
    yield partial(so.pool, row.float(), row.float(), layer.picks[:1, :4])
    if layer.picker is not None:
        yield layer.picker.call(now, index_q, weights, now.batch(layer.picker.keys))
    yield layer.attention(now, positions, q)
