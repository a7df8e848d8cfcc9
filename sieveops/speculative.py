"""The length arithmetic of speculative decoding. It runs on the tensors' device and never synchronises the host."""

import torch
from torch import Tensor

from sieveops._data import checks as check

__all__ = ["accept_greedy", "draft_lengths"]


def draft_lengths(probs: Tensor, *, p_min: float = 0.0, n_min: int = 0, n_max: int | None = None) -> Tensor:
    """How many of each request's draft tokens are worth verifying, as int32 `[B]`.

    Args:
        probs: `[B, n]`, the draft's confidence in each token. A row is cut before its first entry that is under
            `p_min` or NaN.
        n_min: a row left with fewer tokens than this gets 0.
        n_max: caps each row, before `n_min` is applied.
    """
    check.tensor("probs", probs, "Bn", (*check.FLOATS, torch.float64))
    p_min, n_min = check.finite("p_min", p_min), check.integer("n_min", n_min, 0)
    if n_max is not None:
        probs = probs[:, : check.integer("n_max", n_max, 0)]
    # A comparison in 16 bits would round p_min.
    lengths = _leading_true(probs.to(torch.promote_types(probs.dtype, torch.float32)) >= p_min)
    return lengths.masked_fill_(lengths < n_min, 0) if n_min > 1 else lengths


def accept_greedy(draft_tokens: Tensor, target_tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Accepts each draft up to its first difference from the target's greedy choices.

    Args:
        draft_tokens: `[B, n]`.
        target_tokens: `[B, n + 1]`; column j is the target's choice after j draft tokens.
        lengths: `[B]`, how many draft tokens were verified, clamped to `[0, n]`. Later columns may hold anything.

    Returns:
        The number accepted as int32 `[B]`, and the target's token that follows them, `[B]`, in its dtype.
    """
    requests, width = check.tensor("draft_tokens", draft_tokens, "Bn", check.INDICES)
    device = draft_tokens.device
    check.shaped("target_tokens", target_tokens, (requests, width + 1), check.INDICES, device)
    check.shaped("lengths", lengths, (requests,), check.INDICES, device)
    verified = torch.arange(width, device=device) < lengths[:, None]
    accepted = _leading_true((draft_tokens == target_tokens[:, :width]) & verified)
    return accepted, target_tokens.gather(1, accepted[:, None].long())[:, 0]


def _leading_true(mask: Tensor) -> Tensor:
    return ((~mask).cumsum(1, dtype=torch.int32) == 0).sum(1, dtype=torch.int32)
