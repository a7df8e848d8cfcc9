"""Builds a random call of each op from a few parameters. Those that it does not name go to `empty_scene`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sieveops import ops
from sieveops._conformance.scenes import (
    Scene,
    empty_cache,
    empty_scene,
    fill,
    fill_seen,
    garbage,
    random_rows,
    spread_lengths,
)
from sieveops._conformance.trial import Call, Trial
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops.conformance import oracle

BF16, FP16, FP32 = FLOATS = (torch.bfloat16, torch.float16, torch.float32)
VALUE_DIMS = {160: 128, 576: 512, 1088: 1024}  # by the width of a model's keys


def store(
    t: Trial,
    format: str = "fp8_ds_mla",
    count: int = 9,
    *,
    dtype: torch.dtype = BF16,
    page_size: int = 16,
    dim: int | None = None,
    held: str = "plain",
    width: int = 0,
    rope: int | None = None,
) -> Call:
    """`rope` is how many of the row's `width` values come apart."""
    cache = empty_cache(t, format, count // page_size + 3, page_size, dim, held)
    width = width or cache.dim
    values = (random_rows(t, count, width) * (t.uniform(count, 1) * 12 - 8).exp2()).to(dtype)
    slots = t.permutation(cache.num_slots)[:count]
    slots[1:] = garbage(t, slots[1:], 0.15, cache.num_slots)
    if rope is None:
        return Call(ops.store, cache=cache, values=values, slots=slots)
    return Call(ops.store, cache=cache, values=values[:, : width - rope], slots=slots, rope=values[:, width - rope :])


def gather(
    t: Trial,
    format: str = "fp8_ds_mla",
    shape: Sequence[int] = (11,),
    *,
    dtype: torch.dtype = BF16,
    page_size: int = 16,
    dim: int | None = None,
    held: str = "plain",
    any_scales: bool = False,
) -> Call:
    cache = empty_cache(t, format, math.prod(shape) // page_size + 3, page_size, dim, held)
    slots = garbage(t, t.integers(1, cache.num_slots, *shape), 0.2, cache.num_slots)
    fill(t, cache, slots, any_scales=any_scales)
    return Call(ops.gather, cache=cache, slots=slots, dtype=dtype)


def quantize_query(
    t: Trial, rows: int = 3, heads: int = 64, dim: int = 128, source: torch.dtype = BF16, dtype: torch.dtype = E4M3
) -> Call:
    q = t.normal(rows, heads, dim) * (t.uniform(rows, heads, 1) * 26 - 18).exp2()
    return Call(ops.quantize_query, q=q.to(source), weights=t.normal(rows, heads).to(source), scale=0.011, dtype=dtype)


def scoring(
    t: Trial,
    format: str = "fp8_index",
    lengths: Sequence[int] = (150, 65),
    *,
    heads: int = 64,
    dtype: torch.dtype | None = None,
    any_scales: bool = True,
    **scene: Any,
) -> dict[str, Any]:
    """The arguments that both indexer ops take. By default q has the type of the cache's values."""
    built = empty_scene(t, format, lengths, **{"dim": (*FORMATS[format].dims, 128)[0], **scene})
    fill_seen(t, built, any_scales=any_scales)
    dtype = dtype or built.cache.layout.query_dtype
    q, weights = t.normal(built.num_rows, heads, built.cache.dim), t.normal(built.num_rows, heads) + 0.3
    if dtype.itemsize == 1:
        q, weights = (q * 40).clamp(-127, 127), weights / 40
    return {"q": q.to(dtype), "weights": weights, "cache": built.cache, "batch": built.batch}


def indexer_logits(t: Trial, *, out_dtype: torch.dtype = FP32, clean: bool = True, **params: Any) -> Call:
    return Call(ops.indexer_logits, **scoring(t, **params), out_dtype=out_dtype, clean=clean)


def indexer_topk(t: Trial, *, k: int = 2048, scores: bool = False, workspace: int = 256 << 20, **params: Any) -> Call:
    return Call(ops.indexer_topk, **scoring(t, **params), k=k, return_scores=scores, max_workspace_bytes=workspace)


def topk(
    t: Trial,
    rows: int = 2,
    width: int = 300,
    k: int = 32,
    *,
    dtype: torch.dtype = FP32,
    values: str = "normal",
    lengths: Sequence[int] | str | None = None,
    starts: bool = False,
    scores: bool = False,
) -> Call:
    """Columns outside a row's window hold +inf or NaN. `lengths` may be "uneven"."""
    table = SCORES[values](t, rows, width).to(dtype)
    first = t.integers(0, width // 3 + 1, rows) if starts else t.full(0, rows, dtype=torch.int32)
    sizes = None
    if lengths is not None:
        sizes = t.ints(spread_lengths(t, rows, width)[:rows] if lengths == "uneven" else list(lengths))
    positions = t.arange(width) - first[:, None]
    outside = (positions < 0) | (positions >= (width if sizes is None else sizes[:, None]))
    table = table.where(~outside, t.among([math.inf, math.inf, math.nan], width).to(dtype))
    return Call(
        ops.topk, scores=table, k=k, lengths=sizes, column_starts=first if starts else None, return_scores=scores
    )


def _clustered(t: Trial, rows: int, width: int) -> Tensor:
    """Adjacent fp32 numbers: ascending, descending and shuffled rows in turn."""
    orders = torch.stack([t.arange(width), t.arange(width).flip(0), t.permutation(width)])
    return 1 + orders[t.arange(rows) % 3] * 2.0**-23


def _every_exponent(t: Trial, rows: int, width: int) -> Tensor:
    return t.integers(-(2**31), 2**31, rows, width).view(FP32)


def _sprinkled(t: Trial, shape: Sequence[int], share: float, values: Sequence[float]) -> Tensor:
    return t.normal(*shape).where(t.uniform(*shape) >= share, t.among(values, *shape))


SCORES: dict[str, Any] = {
    "normal": lambda t, *shape: t.normal(*shape),
    "negative": lambda t, *shape: -t.normal(*shape).exp(),
    "narrow": lambda t, *shape: 1000 + t.uniform(*shape),
    "clustered": _clustered,
    "equal": lambda t, *shape: t.full(0.5, *shape),
    "few_levels": lambda t, *shape: t.among([-1.0, -0.0, 0.0, 0.0, -0.0, 1.0, 1 + 2**-23, -2.0] + [-3.0] * 24, *shape),
    "signed_zeros": lambda t, *shape: t.among([0.0, -0.0], *shape),
    "rectified": lambda t, *shape: (t.normal(*shape) - 2).relu(),
    "subnormal": lambda t, *shape: (t.integers(0, 999, *shape) + t.integers(-1, 1, *shape) * (1 << 30) * 2).view(FP32),
    "any_bits": _every_exponent,
    "beyond_fp16": lambda t, *shape: t.normal(*shape) * 1e30,
    "non_finite": lambda t, *shape: _sprinkled(t, shape, 0.1, [math.nan, -math.nan, math.inf, -math.inf]),
    "mostly_masked": lambda t, *shape: _sprinkled(t, shape, 0.97, [math.nan, -math.inf]),
    "lowest_finite": lambda t, *shape: t.among([-math.inf, torch.finfo(FP32).min], *shape),
    "rising": lambda t, *shape: t.normal(*shape).sort(1).values,
    "falling": lambda t, *shape: t.normal(*shape).sort(1, descending=True).values,
    "periodic": lambda t, *shape: t.normal(*shape) + 20 * (t.arange(shape[1]) % 32 == 0),
    "late_burst": lambda t, *shape: t.normal(*shape) + 20 * (t.arange(shape[1]) > shape[1] * 0.9),
}


def picked_positions(t: Trial, lengths: Tensor, k: int) -> Tensor:
    """As `topk` gives them: min(k, length) distinct positions in ascending order, then -1."""
    edges = t.arange(k + 1).long() * lengths[:, None].clamp(min=k) // max(k, 1)
    positions = edges[:, :-1] + t.integers(0, 2**30, len(lengths), k) % edges.diff()
    return positions.where(positions < lengths[:, None], -1).int()


def _indices(t: Trial, scene: Scene, k: int, pattern: str) -> Tensor:
    if pattern == "window":
        return oracle.window_indices(scene.lengths, k)
    if pattern == "sorted":
        return picked_positions(t, scene.lengths, k)
    # Some repeat, and some lie just past their row's length.
    positions = t.integers(0, 2**30, scene.num_rows, k) % (scene.lengths[:, None] + 3)
    if pattern == "late":
        positions[:, : k * 7 // 8] = -1
    return garbage(t, positions, 0.2)


def attended(
    t: Trial,
    format: str = "fp8_ds_mla",
    lengths: Sequence[int] = (150, 40),
    *,
    k: int = 64,
    pattern: str = "sorted",
    slots: bool = False,
    counts: bool = False,
    magnitude: float = 1.0,
    any_scales: bool = False,
    width: int = 0,
    **scene: Any,
) -> tuple[int, dict[str, Any]]:
    """The number of rows, and the arguments that say what they attend to.

    The `pattern` of indices is "sorted", a "window", random with "holes", valid only in "late" columns, or "all".
    """
    built = empty_scene(t, format, lengths, **scene)
    limits = t.integers(-1, k + 3, built.num_rows) if counts else None
    if pattern == "all":
        fill_seen(t, built, magnitude, any_scales=any_scales, width=width)
        return built.num_rows, {"cache": built.cache, "indices": None, "batch": built.batch, "counts": limits}
    positions = _indices(t, built, k, pattern)
    where = oracle.to_slots(positions, built.batch, built.cache)
    used = where if limits is None else where.where(t.arange(k) < limits[:, None], -1)
    fill(t, built.cache, used, magnitude, any_scales=any_scales, width=width)
    if not slots:
        return built.num_rows, {"cache": built.cache, "indices": positions, "batch": built.batch, "counts": limits}
    if pattern in ("holes", "late"):
        where = where.where(where >= 0, garbage(t, where, 1, built.cache.num_slots))
    return built.num_rows, {"cache": built.cache, "indices": where, "batch": None, "counts": limits}


def sparse_attention(
    t: Trial,
    *,
    heads: int = 16,
    dtype: torch.dtype | None = None,
    spread: float = 2.0,
    rope: int | None = None,
    sink: bool = False,
    extra: dict[str, Any] | None = None,
    returns: str = "lse",
    value_dim: int | None = None,
    batch_invariant: bool = False,
    **params: Any,
) -> Call:
    """`spread` is about the standard deviation of the scaled scores; `extra` changes `params` for a second cache."""
    num_rows, arguments = attended(t, **params)
    cache, batch = arguments["cache"], arguments["batch"]
    if extra is not None:
        arguments |= {f"extra_{name}": value for name, value in attended(t, **{**params, **extra})[1].items()}
    magnitude, width = params.get("magnitude", 1.0), params.get("width") or cache.dim
    stored = cache.layout.values.dtype
    q = (t.normal(num_rows, heads, width) * magnitude).to(dtype or (stored if stored in FLOATS else BF16))
    if rope is not None:
        q, arguments["q_rope"] = q[..., : width - rope], q[..., width - rope :]
    is_plain_topk = params.get("pattern", "sorted") == "sorted" and batch is not None and batch.is_causal
    return Call(
        ops.sparse_attention,
        q=q,
        **arguments,
        scale=spread / (magnitude**2 * width**0.5),
        sink=t.normal(heads) * 3 + 3 if sink else None,
        value_dim=value_dim,
        batch_invariant=batch_invariant,
        return_lse="lse" in returns,
        return_max="max" in returns,
        plain_topk=is_plain_topk and batch.compress_ratio == 1 and arguments["counts"] is None,
    )


def merge_partials(
    t: Trial,
    parts: int = 3,
    rows: int = 3,
    heads: int = 8,
    dim: int = 512,
    *,
    dtype: torch.dtype = BF16,
    sink: bool = False,
    offset: float = 0.0,
    spread: float = 3.0,
) -> Call:
    """A fifth of the parts are empty, with NaN for their outs."""
    lses = t.normal(parts, rows, heads) * spread + offset
    lses = lses.where(t.uniform(*lses.shape) > 0.2, t.among([-math.inf, math.inf, math.nan], *lses.shape))
    outs = t.normal(parts, rows, heads, dim).where(lses.isfinite()[..., None], math.nan)
    return Call(ops.merge_partials, outs=outs.to(dtype), lses=lses, sink=t.normal(heads) * 3 + offset if sink else None)


def merge_topk(
    t: Trial,
    parts: int = 3,
    rows: int = 2,
    width: int = 40,
    k: int = 32,
    *,
    values: str = "normal",
    is_sorted: bool = False,
    stride: int = 5,
) -> Call:
    """Candidates lie about `stride` apart. Those that stand for none score +inf, unless sorted as `topk` gives them."""
    count = parts * width
    positions = t.uniform(rows, count).argsort(1).int() * stride + t.integers(0, stride, rows, count)
    positions = positions.view(rows, parts, width).transpose(0, 1)
    if is_sorted:
        kept = t.integers(width // 2, 2 * width + 1, parts, rows, 1)
        positions = positions.sort(2).values.where(t.arange(width) < kept, -1)
    else:
        positions = positions.where(t.uniform(*positions.shape) > 0.2, t.integers(-3, 0, *positions.shape))
    scores = SCORES[values](t, rows, count).view(rows, parts, width).transpose(0, 1)
    scores = scores.where(positions >= 0, -math.inf if is_sorted else math.inf)
    return Call(ops.merge_topk, positions=positions, scores=scores, k=k)


def to_slots(t: Trial, lengths: Sequence[int] = (150, 40), k: int = 37, **scene: Any) -> Call:
    built = empty_scene(t, "fp8_index", lengths, **scene)
    return Call(ops.to_slots, positions=_indices(t, built, k, "holes"), batch=built.batch, cache=built.cache)


def window_indices(t: Trial, rows: int = 9, window: int = 128) -> Call:
    return Call(ops.window_indices, lengths=garbage(t, t.integers(0, 2 * window + 2, rows), 0.2), window=window)


def localize(t: Trial, rows: int = 3, k: int = 70, rank: int = 1, world_size: int = 4, interleave: int = 1) -> Call:
    positions = garbage(t, t.integers(0, 100_000, rows, k), 0.2)
    return Call(ops.localize, positions=positions, rank=rank, world_size=world_size, interleave=interleave)
