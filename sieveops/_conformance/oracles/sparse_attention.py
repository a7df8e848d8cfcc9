"""The oracle of `sparse_attention`, and its accuracy rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import Rows, Sight, chunks_of, joined, longest_of, reachable, row_numbers
from sieveops._conformance.oracles.rules import beside, underflow, within, worst
from sieveops._conformance.oracles.stored_bytes import read_rows
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache

LSE_ABSOLUTE, LSE_RELATIVE = 1e-4, 3e-5
SCORE_MARGIN = 1e-6  # of |scale| sum_d |q k|
# By q's dtype: the relative L2 error of a row and head, and an element's error as a share of sum p |v|.
ATTENTION_MARGINS = {torch.bfloat16: (6e-3, 2**-6), torch.float16: (6e-3, 2**-6), torch.float32: (1e-3, 2**-9)}


class _Results(NamedTuple):
    out: Tensor
    lse: Tensor
    max: Tensor
    magnitudes: Tensor
    rounded: tuple["Attention", ...] = ()


class Attention(_Results):
    """`magnitudes` is `sum p |v|`. `rounded` holds the results with keys rounded to q's dtype, where those differ.

    Two more attributes lie outside the tuple, whose length is public: `score_errors`, how far summing in fp32 may move
    a score of each row and head, and `floors`, how far weights that underflow may move each output.
    """

    score_errors: Tensor | float = 0.0
    floors: Tensor | float = 0.0


def sparse_attention(
    q: Tensor,
    cache: PagedCache,
    indices: Tensor | None,
    scale: float,
    *,
    batch: Batch | None,
    q_rope: Tensor | None = None,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    extra_cache: PagedCache | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    extra_batch: Batch | None = None,
    value_dim: int | None = None,
    rows: Rows = None,
) -> Attention:
    q, q_rope, sink = reachable(q, q_rope, sink)
    chosen = row_numbers(rows, q)
    sources = [reachable(cache, indices, counts, batch)]
    if extra_cache is not None:
        sources.append(reachable(extra_cache, extra_indices, extra_counts, extra_batch))
    caches, slots = [each[0] for each in sources], [_attended_slots(len(q), chosen, *each) for each in sources]
    queries = joined(q[chosen], None if q_rope is None else q_rope[chosen])
    heads, dim = queries.shape[1:]
    valid, width = torch.cat(slots, 1) >= 0, value_dim or min(dim, 512)

    def keys_of(part: slice, scale_dtype: torch.dtype) -> Tensor:
        pairs = zip(caches, slots, strict=True)
        return torch.cat([read_rows(source, each[part], scale_dtype)[..., :dim] for source, each in pairs], 1)

    def weigh(part: slice, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = (queries[part] @ keys.transpose(1, 2) * scale).where(valid[part, None], -inf)
        lse = scores.logsumexp(-1)
        return ((scores - lse[..., None]).exp() * sink_share(lse, sink)).where(valid[part, None], 0), lse, _amax(scores)

    def attend(keys: Tensor, p: Tensor, lse: Tensor, largest: Tensor) -> Attention:
        return Attention(p @ keys[..., :width], lse, largest, p @ keys[..., :width].abs())

    pieces, score_errors, floors = [], [], []
    for part in chunks_of(len(chosen), valid.shape[1] * max(heads, dim), q.device):
        keys = keys_of(part, torch.float64)
        weights = weigh(part, keys)
        exact = attend(keys, *weights)
        roundings = [each.to(q.dtype).double() for each in (keys, keys_of(part, q.dtype))]
        pieces.append([exact, *(exact if each.equal(keys) else attend(each, *weigh(part, each)) for each in roundings)])
        products = (queries[part].abs() @ keys.abs().transpose(1, 2)).where(valid[part, None], 0)
        score_errors.append(SCORE_MARGIN * abs(scale) * _amax(products).clamp(min=0))
        floors.append(_lost_to_underflow(weights[0], q.dtype) @ keys[..., :width].abs())
    exact, *rounded = (_concatenated(variant) for variant in zip(*pieces, strict=True))
    result = Attention(*exact[:4], tuple(each for each in rounded if not each.out.equal(exact.out)))
    result.score_errors, result.floors = torch.cat(score_errors), torch.cat(floors)
    return result


def _amax(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, 1), value=-inf).amax(-1)


def _lost_to_underflow(p: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels hold weights in q's dtype, as shares of the largest, and apply the sink in fp32."""
    largest = _amax(p)[..., None]
    rounded_away = (underflow(dtype) * largest).where(p < torch.finfo(dtype).smallest_normal * largest, 0)
    return p.minimum(rounded_away + underflow(torch.float32))


def _attended_slots(
    num_rows: int, rows: Tensor, cache: PagedCache, indices: Tensor | None, counts: Tensor | None, batch: Batch | None
) -> Tensor:
    if batch is None:
        assert indices is not None
        slots = indices[rows].long()
        slots = slots.where((slots >= 0) & (slots < cache.num_slots), -1)
    else:
        sight = Sight(batch, cache, num_rows)
        everything = torch.arange(longest_of(sight.lengths[rows]), device=rows.device)[None]
        slots = sight.slots(rows, everything.expand(len(rows), -1) if indices is None else indices[rows])
    if counts is not None:
        slots = slots.where(torch.arange(slots.shape[1], device=rows.device) < counts[rows, None], -1)
    return slots


def sink_share(lse: Tensor, sink: Tensor | None) -> Tensor | float:
    return 1.0 if sink is None else (lse - sink.double()).sigmoid()[..., None]


def _concatenated(pieces: Sequence[Attention]) -> Attention:
    out, lse, largest, magnitudes = (torch.cat(each) for each in zip(*(piece[:4] for piece in pieces), strict=True))
    return Attention(out, lse, largest, magnitudes)


def attention(out: Tensor, want: Attention, *, lse: Tensor | None = None, max: Tensor | None = None) -> float:
    """Returns the worst relative L2 error of a row and head."""
    l2_margin, element_margin = ATTENTION_MARGINS[out.dtype]
    got, floors = beside(out, want.out, "out").double(), torch.zeros_like(want.out) + underflow(out.dtype) + want.floors
    # Scores that are each off by at most e move a weight by a factor of at most exp(2 e).
    drift = torch.expm1(2 * (torch.zeros_like(want.lse) + want.score_errors)).nan_to_num()
    widening = _widening(want, lambda each: (each.out - want.out).abs())
    within(got, want.out, (element_margin + drift[..., None]) * want.magnitudes + widening + floors, "out")
    errors, norms = (got - want.out).norm(dim=-1), want.out.norm(dim=-1)
    bound = (l2_margin + drift) * norms + _widening(want, lambda each: (each.out - want.out).norm(dim=-1))
    within(errors, torch.zeros_like(errors), bound + floors.norm(dim=-1), "the L2 error of out")
    if lse is not None:
        logarithm(lse, want, "lse")
    if max is not None:
        logarithm(max, want, "max")
    return worst(errors / norms)


def logarithm(got: Tensor, want: Attention, name: str) -> None:
    values = getattr(want, name)
    widening = _widening(want, lambda each: (getattr(each, name) - values).abs())
    got = beside(got, values, name, torch.float32).double()
    within(got, values, LSE_ABSOLUTE + LSE_RELATIVE * values.abs() + want.score_errors + widening, name)


def _widening(want: Attention, distance: Callable[[Attention], Tensor]) -> Tensor | float:
    """How far the permitted rounding of the keys moves a result."""
    return torch.stack([distance(each) for each in want.rounded]).amax(0) if want.rounded else 0.0


def rule(got: Sequence[Tensor], want: Attention, given: dict[str, Any]) -> float:
    beside(got[0], want.out, "out", given["q"].dtype)
    asked = [key for key in ("lse", "max") if given[f"return_{key}"]]
    return attention(got[0], want, **dict(zip(asked, got[1:], strict=True)))
