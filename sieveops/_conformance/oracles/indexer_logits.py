"""The oracle of `indexer_logits`, and its accuracy rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import Rows, Sight, chunks_of, longest_of, reachable, row_numbers
from sieveops._conformance.oracles.rules import beside, rounding, within
from sieveops._conformance.oracles.stored_bytes import E4M3, read_rows
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache

LOGIT_MARGIN = 5e-4  # of sum_h |w| sum_d |q k|


class Logits(NamedTuple):
    """`values` is -inf where a row does not see; `magnitudes` is `sum_h |w| sum_d |q k|`."""

    values: Tensor
    magnitudes: Tensor
    seen: Tensor
    lengths: Tensor


def indexer_logits(q: Tensor, weights: Tensor, cache: PagedCache, batch: Batch, *, rows: Rows = None) -> Logits:
    q, weights, cache, batch = reachable(q, weights, cache, batch)
    chosen, sight = row_numbers(rows, q), Sight(batch, cache, len(q))
    lengths = sight.lengths[chosen]
    values = torch.full((len(chosen), sight.width), -inf, dtype=torch.float64, device=q.device)
    magnitudes, seen = torch.zeros_like(values), torch.zeros_like(values, dtype=torch.bool)
    longest = longest_of(lengths)
    for part in chunks_of(len(chosen), longest * max(q.shape[1:]), q.device):
        these, length = chosen[part], longest_of(lengths[part])
        slots = sight.slots(these, torch.arange(length, device=q.device).expand(len(these), length))
        keys = read_rows(cache, slots).transpose(1, 2)
        queries = q.view(torch.uint8)[these].view(E4M3) if q.dtype == E4M3 else q[these]
        queries, weight = queries.float().double(), weights[these, None].double()
        seen[part, :length] = slots >= 0
        values[part, :length] = (weight @ (queries @ keys).relu())[:, 0].where(slots >= 0, -inf)
        magnitudes[part, :length] = (weight.abs() @ queries.abs() @ keys.abs())[:, 0]
    return Logits(values, magnitudes, seen, lengths)


def logits(got: Tensor, want: Logits, *, clean: bool = True) -> float:
    """Returns the worst error as a share of its bound."""
    dtype, got = got.dtype, beside(got, want.values, "logits").double()
    values = want.values
    if dtype == torch.float16:
        values = values.clamp(-65504, 65504).where(want.seen, -inf)
    if not clean:
        got = got.where(torch.arange(got.shape[1], device=got.device) < want.lengths[:, None], -inf)
    margin = LOGIT_MARGIN * want.magnitudes
    return within(got, values, margin + rounding(values.abs() + margin, dtype), "logits")


def rule(got: Sequence[Tensor], want: Logits, given: dict[str, Any]) -> float:
    beside(got[0], want.values, "logits", given["out_dtype"])
    return logits(got[0], want, clean=given["clean"])
