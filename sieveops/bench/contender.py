"""Something to time, and our own ops as one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import sieveops as so
from sieveops._dispatch.selection import select
from sieveops.bench.inputs import Inputs, split_off_longest


def _unchanged(inputs: Inputs, result: Any) -> Any:
    return result


@dataclass(frozen=True)
class Contender:
    """`bind` does what stays outside the timing and returns the timed call.

    `convert` brings that call's result to our conventions, for checking. A step's result is (positions, out).
    With `any_ties`, a top-k may choose among equal scores as it likes.
    """

    bind: Callable[[Inputs], Callable[[], Any]]
    convert: Callable[[Inputs, Any], Any] = _unchanged
    any_ties: bool = False


def from_function(function: Callable[[Inputs], Any]) -> Contender:
    return Contender(lambda inputs: partial(function, inputs))


def ours(backend: str | None = None) -> Contender:
    def bind(inputs: Inputs) -> Callable[[], Any]:
        if inputs.case.op == "selection":
            return partial(select, run_ours(inputs, backend, so.explain).combination, backend)
        if inputs.case.apart:
            parts = split_off_longest(inputs)
            return lambda: [run_ours(part, backend) for part in parts]
        return partial(run_ours, inputs, backend)

    return Contender(bind, lambda inputs, result: torch.cat(result) if inputs.case.apart else result)


def run_ours(inputs: Inputs, backend: str | None = None, call: Callable[..., Any] | None = None) -> Any:
    """Runs the case's ops, or hands each with its arguments to `call`."""
    x, case = inputs, inputs.case
    logits, topk, indexer_topk, attention, quantize = _OPS if call is None else (partial(call, op) for op in _OPS)
    if case.op == "logits":
        return logits(x.index_q, x.weights, x.index_cache, x.batch, clean=False, backend=backend)
    if case.op == "topk":
        return topk(x.scores, case.k, lengths=x.lengths, backend=backend)
    if case.op == "layer":
        return x.layer.run(backend, call)
    if case.trains:
        return x.training.run(case, backend, call)
    if case.op == "quantize_query":
        return quantize(x.index_q, x.weights, backend=backend)
    if not case.scores_keys:
        return attention(x.q, x.cache, scale=x.scale, backend=backend, **x.picks)
    positions = indexer_topk(x.index_q, x.weights, x.index_cache, x.batch, case.k, within=x.blocks, backend=backend)
    if case.op == "indexer_topk":
        return positions
    indices = positions if call is None else x.lengths[:, None].expand(-1, case.k)
    if case.window_format:
        return positions, attention(x.q, scale=x.scale, backend=backend, **x.keys_at(indices))
    return positions, attention(x.q, x.cache, indices, x.scale, batch=x.batch, backend=backend)


def chosen_backends(inputs: Inputs, backend: str | None) -> str:
    """The backends that `run_ours` runs on, joined by "+"."""
    explained = run_ours(inputs, backend, so.explain)
    parts = explained if isinstance(explained, tuple) else (explained,)
    return "+".join(dict.fromkeys(name for part in parts for name in (part.backend or "none").split("+")))


_OPS: tuple[Callable[..., Any], ...] = (
    so.indexer_logits,
    so.topk,
    so.indexer_topk,
    so.sparse_attention,
    so.quantize_query,
)
