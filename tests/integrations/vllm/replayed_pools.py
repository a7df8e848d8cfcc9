"""Traces the plugin's pooling once and replays it on other steps, as a full CUDA graph does. It runs beside vLLM."""

from types import SimpleNamespace

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sieveops as so
from sieveops.integrations.vllm._layer import Stored
from sieveops.integrations.vllm._pooled.forward_pass import Pass
from sieveops.integrations.vllm._pooled.pooler import Pooler
from sieveops.integrations.vllm._step import Step

PAGE_SIZE, ROWS = 4, 160


def replay(tokens, bias, ratio, steps):
    """`tokens [requests, length, width]` hold values and gates, and a step has each request's rows as a range.

    Returns, for each step, the request, number and row of every pool that it finished.
    """
    (requests, length, width), halves = tokens.shape, 2 if ratio == 4 else 1
    layer = torch.nn.Module()
    layer.vllm_config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context={}))
    pooler = Pooler(layer, "", width // halves // 2, ratio, 1, halves == 2)
    (recent,) = layer.vllm_config.compilation_config.static_forward_context.values()
    table = torch.randperm(requests * length // PAGE_SIZE, dtype=torch.int32).view(requests, -1)
    pages = torch.full((table.numel(), 3, PAGE_SIZE, width), torch.nan)[:, 1]  # between other layers' pages

    def forward(pages, seq_lens, bounds, slots, rows):
        step = Step(so.Batch.causal(seq_lens, table, cu_seqlens_q=bounds), None, ROWS, None)
        now = Pass(ROWS, lambda _: Stored(so.PagedCache("fp32", pages), slots, step))
        pooler.keep(now, rows)
        return pooler.close(now, bias), *now.closed(recent, ratio)

    def inputs(step):
        owners = torch.tensor([request for request, rows in enumerate(step) for _ in rows], dtype=torch.int64)
        positions = torch.tensor([position for rows in step for position in rows], dtype=torch.int64)
        slots, rows = torch.full((ROWS,), -1), torch.full((ROWS, width), torch.nan)
        slots[: len(owners)] = table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        rows[: len(owners)] = tokens[owners, positions]
        seq_lens, bounds = torch.tensor([each.stop for each in step]), torch.tensor([0, *map(len, step)]).cumsum(0)
        return pages, seq_lens.int(), bounds.int(), slots, rows

    graph, results = make_fx(forward)(*inputs([range(0)] * requests)), []
    for step in steps:
        pooled, ends, _, bounds = graph(*inputs(step))
        owners = torch.bucketize(torch.arange(len(ends)), bounds, right=True) - 1
        pools = zip(owners.tolist(), (ends - 1).tolist(), pooled.tolist(), strict=True)
        results.append([each for each in pools if each[1] >= 0])
    return results
