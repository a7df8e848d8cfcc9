"""What the accuracy rules are made of."""

import torch
from torch import Tensor, inf

from sieveops._conformance.oracles.common import reachable

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(AssertionError):
    """A result breaks an accuracy rule."""


def exact(got: Tensor, want: Tensor, name: str = "result") -> None:
    """Equal in shape, dtype and value. NaN equals NaN, and -0.0 equals 0.0."""
    got = beside(got, want, name, want.dtype)
    if want.is_floating_point():
        got, want = _widened(got), _widened(want)
    refuse((got != want) & ((got == got) | (want == want)), name, got, want)


def same_bits(got: Tensor, want: Tensor, name: str = "result") -> None:
    """Equal in shape, dtype and every bit."""
    (want,) = reachable(want)
    got, bits = beside(got, want, name, want.dtype), _BITS[want.itemsize]
    refuse(got.view(bits) != want.view(bits), f"the bits of {name}", got, want)


def rounding(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return magnitudes * torch.finfo(dtype).eps / 2 + underflow(dtype)


def underflow(dtype: torch.dtype) -> float:
    """Half of fp16's smallest step. The wider types may flush their subnormals to zero."""
    return 2.0**-25 if dtype == torch.float16 else torch.finfo(dtype).smallest_normal


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float().double() if tensor.itemsize == 1 else tensor.double()


def beside(got: Tensor, want: Tensor, name: str, dtype: torch.dtype | None = None) -> Tensor:
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)}, expected {list(want.shape)}")
    if dtype is not None and got.dtype != dtype:
        raise Mismatch(f"{name} is {got.dtype}, expected {dtype}")
    return got.to(want.device)


def within(got: Tensor, want: Tensor, bound: Tensor, name: str) -> float:
    """Finite values lie within the bound, and the others match exactly."""
    shares = ((got - want).abs() / bound).where(want.isfinite(), inf)
    shares = shares.where((got != want) & ~(got.isnan() & want.isnan()), 0).nan_to_num(inf, inf)
    refuse(shares > 1, name, got, want, shares, bound)
    return worst(shares)


def between(got: Tensor, *ends: Tensor, name: str) -> None:
    """Each value lies in the span of its `ends`."""
    got, (low, high) = _widened(got), torch.stack(list(map(_widened, ends))).aminmax(dim=0)
    refuse(~((low <= got) & (got <= high)), name, got, (low + high) / 2, bound=(high - low) / 2)


def magnitudes_between(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest magnitude of a number in each span."""
    return low.maximum(-high).clamp(min=0), high.maximum(-low)


def worst(shares: Tensor) -> float:
    return float(shares.nan_to_num(0, 0).max()) if shares.numel() else 0.0


def refuse(
    wrong: Tensor, name: str, got: Tensor, want: Tensor, badness: Tensor | None = None, bound: Tensor | None = None
) -> None:
    if not wrong.any():
        return
    flat = (wrong.byte() if badness is None else badness).flatten().argmax()
    where = tuple(int(each) for each in torch.unravel_index(flat.cpu(), wrong.shape))
    allowed = "" if bound is None else f" within {float(bound[where]):.3g}"
    rows = wrong.reshape(len(wrong), -1).any(1).nonzero()[:, 0].tolist() if wrong.dim() > 1 else []
    in_rows = f", in rows {str(rows[:8])[1:-1]}{' ...' * (len(rows) > 8)}" if rows else ""
    raise Mismatch(
        f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong{in_rows}; at {list(where)} "
        f"got {got[where].item():.9g}, expected {want[where].item():.9g}{allowed}"
    )
