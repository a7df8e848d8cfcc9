"""`pool`, and `expand_blocks`, which turns picked pools back into tokens."""

import math
from functools import partial

import torch

from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FLOATS, FP32, picked_positions
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import INT32_MAX, garbage
from sieveops._conformance.trial import Call, Trial
from sieveops._ops.expand_blocks import expand_blocks
from sieveops._ops.pool import pool
from sieveops.conformance import compare

pools, expansions = GROUPS = Cases("pool"), Cases("expand_blocks")


def _pool(
    t: Trial,
    groups: int = 3,
    width: int = 4,
    dim: int = 40,
    *,
    tokens: int = 0,
    dtype: torch.dtype = BF16,
    gate_dtype: torch.dtype | None = BF16,
    bias_dtype: torch.dtype | None = FP32,
    spread: float = 2.0,
) -> Call:
    """Token 0, which careless kernels read in place of a bad index, is NaN. So is each value behind a gate of -inf."""
    tokens = tokens or groups * width + 2
    values, gates = t.normal(tokens, dim), t.normal(tokens, dim) * spread
    if gate_dtype:
        masked = t.uniform(tokens, dim) < 0.1
        values[masked], gates[masked] = math.nan, -math.inf
    values[0], gates[0] = math.nan, math.nan
    return Call(
        pool,
        values=values.to(dtype),
        gates=gates.to(gate_dtype) if gate_dtype else None,
        indices=garbage(t, t.integers(1, tokens, groups, width), 0.2, tokens),
        bias=t.normal(width, dim).to(bias_dtype) if bias_dtype else None,
    )


for dtype in FLOATS:
    pools.add(label(dtype), SMALL, _pool, dtype=dtype, gate_dtype=dtype, bias_dtype=dtype)
pools.add("mean", SMALL, _pool, gate_dtype=None, bias_dtype=None)
pools.add("no_gates", SMALL, _pool, gate_dtype=None)
pools.add("no_bias", SMALL, _pool, gate_dtype=FP32, bias_dtype=None)
pools.add("gates_beyond_exp", SMALL, _pool, width=40, dtype=FP32, gate_dtype=FP32, spread=100)
for groups, width, dim, size in (
    (0, 4, 8, SMALL),
    (2, 0, 8, SMALL),
    (2, 4, 0, SMALL),
    (5, 1, 131, SMALL),
    (33, 2, 512, QUICK),
    (70, 4, 128, QUICK),
    (33, 8, 512, QUICK),
    (9, 128, 512, QUICK),
    (2, 1001, 77, QUICK),
    (70000, 3, 8, FULL),
):
    pools.add(f"shape/{groups}x{width}x{dim}", size, _pool, groups=groups, width=width, dim=dim)


@pools.define("no_tokens", SMALL)
def _no_tokens(t: Trial) -> Call:
    call = _pool(t)
    return call.but(values=call["values"][:0], gates=call["gates"][:0])


@pools.define("garbage/indices/int64", QUICK)
def _wide_indices(t: Trial) -> Call:
    call = _pool(t, groups=40)
    return call.but(indices=garbage(t, call["indices"].long(), 0.5))


@pools.define("by_heart", SMALL)
def _pool_by_heart(t: Trial) -> None:
    values, gates = t.floats([[1, 10], [3, 20], [5, 60]]), t.floats([[0, 0], [0, -math.inf], [-math.inf, 0]])
    call = Call(pool, values=values, gates=gates, indices=t.ints([[0, 1, 2], [2, -1, 3], [-1, 3, 9]]))
    compare.exact(t.run(call), t.floats([[2, 35], [0, 60], [0, 0]]), "pooled")


def _random_pool(t: Trial, roams: bool) -> Call:
    dtypes = {name: t.random.choice((*FLOATS, None)) for name in ("gate_dtype", "bias_dtype")}
    shape = (draw.size(t, 200), draw.size(t, 600)) if roams else (t.random.choice((2, 4, 8, 128)), 512)
    return _pool(t, draw.size(t, 40), *shape, dtype=t.random.choice(FLOATS), **dtypes)  # type: ignore[arg-type]


draw.add_random_cases(pools, _random_pool, 8)
promises.add_promises(
    pools,
    tiny=_pool,
    serving={"": partial(_pool, groups=32, width=8, dim=512)},
    largest=partial(_pool, groups=promises.MOST_ROWS, bias_dtype=None),
)


def _expand(
    t: Trial, rows: int = 6, count: int = 9, block_size: int = 4, *, tail: bool = True, is_picked: bool = False
) -> Call:
    """Blocks as `topk` picks whole pools; or in any order, with repeats, garbage and some past the length."""
    lengths = t.integers(0, 2 * (count + 1) * block_size, rows)
    if is_picked:
        blocks = picked_positions(t, lengths // block_size, count)
    else:
        blocks = garbage(t, t.integers(0, 2**30, rows, count) % (lengths[:, None] // block_size + 2), 0.2)
        lengths = garbage(t, lengths, 0.1)
    return Call(expand_blocks, blocks=blocks, block_size=block_size, lengths=lengths, tail=tail)


for tail in (False, True):
    for block_size in (1, 4, 7, 128):
        expansions.add(f"block_size/{block_size}/tail{tail:d}", SMALL, _expand, block_size=block_size, tail=tail)
    expansions.add(f"picked/tail{tail:d}", QUICK, _expand, rows=33, count=512, tail=tail, is_picked=True)
for rows, count, size in ((0, 4, SMALL), (3, 0, SMALL), (2, 1100, SMALL), (9, 5000, QUICK), (70000, 3, FULL)):
    expansions.add(f"shape/{rows}x{count}", size, _expand, rows=rows, count=count)


@expansions.define("garbage/int64", QUICK)
def _wide_blocks(t: Trial) -> Call:
    call = _expand(t, rows=40)
    return call.but(**{name: garbage(t, call[name].long(), 0.4) for name in ("blocks", "lengths")})


@expansions.define("by_heart", SMALL)
def _expand_by_heart(t: Trial) -> None:
    blocks = t.ints([[2, 0], [-1, 1], [3, 0], [9, -1], [INT32_MAX // 3, INT32_MAX]])
    call = Call(expand_blocks, blocks=blocks, block_size=3, lengths=t.ints([11, 6, 10, 2, INT32_MAX]), tail=True)
    rows = [[6, 7, 8, 0, 1, 2, 9, 10], [3, 4, 5], [9, 0, 1, 2], [0, 1], [INT32_MAX - 1]]
    compare.exact(t.run(call), t.ints([row + [-1] * (8 - len(row)) for row in rows]), "positions")


def _random_expand(t: Trial, roams: bool) -> Call:
    block_size = draw.size(t, 70) if roams else t.random.choice((4, 8))
    return _expand(t, draw.size(t, 40), draw.size(t, 2500), block_size, tail=draw.flip(t), is_picked=not roams)


draw.add_random_cases(expansions, _random_expand, 8)
promises.add_promises(
    expansions,
    tiny=_expand,
    serving={"": partial(_expand, rows=8, count=512, is_picked=True)},
    largest=partial(_expand, rows=promises.MOST_ROWS),
)
