"""The accuracy rules. Every element is compared, and a breach raises `Mismatch`, which names the worst one.

`verify` does it all in one call:

    result = sieveops.sparse_attention(q, cache, indices, scale, batch=batch, return_lse=True)
    compare.verify(sieveops.sparse_attention, result, q, cache, indices, scale, batch=batch, return_lse=True)
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, inf

from sieveops.conformance import oracle
from sieveops.conformance.oracle import Attention, Logits, Rows

LOGIT_MARGIN = 5e-4  # of sum_h |w| sum_d |q k|
LSE_ABSOLUTE, LSE_RELATIVE = 1e-4, 3e-5
MERGE_MARGIN = 1e-4  # of sum p |out|
# By q's dtype: the relative L2 error of a row and head, and an element's error as a share of sum p |v|.
ATTENTION_MARGINS = {torch.bfloat16: (6e-3, 2**-6), torch.float16: (6e-3, 2**-6), torch.float32: (1e-3, 2**-9)}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(AssertionError):
    """A result breaks an accuracy rule."""


def exact(got: Tensor, want: Tensor, name: str = "result") -> None:
    """Equal in shape, dtype and value. NaN equals NaN, and -0.0 equals 0.0."""
    got = _beside(got, want, name, want.dtype)
    if want.is_floating_point():
        got, want = _widened(got), _widened(want)
    _refuse((got != want) & ((got == got) | (want == want)), name, got, want)


def same_bits(got: Tensor, want: Tensor, name: str = "result") -> None:
    """Equal in shape, dtype and every bit."""
    (want,) = oracle.reachable(want)
    got, bits = _beside(got, want, name, want.dtype), _BITS[want.itemsize]
    _refuse(got.view(bits) != want.view(bits), f"the bits of {name}", got, want)


def logits(got: Tensor, want: Logits, *, clean: bool = True) -> float:
    """Returns the worst error as a share of its bound."""
    dtype, got = got.dtype, _beside(got, want.values, "logits").double()
    values = want.values
    if dtype == torch.float16:
        values = values.clamp(-65504, 65504).where(want.seen, -inf)
    if not clean:
        got = got.where(torch.arange(got.shape[1], device=got.device) < want.lengths[:, None], -inf)
    margin = LOGIT_MARGIN * want.magnitudes
    return _within(got, values, margin + _rounding(values.abs() + margin, dtype), "logits")


def picks(got: Tensor, want: Logits, k: int, scores: Tensor | None = None) -> None:
    """`indexer_topk`'s positions may differ from the oracle's only within the logits' margin of the k-th score."""
    best = oracle.best_of(want, k).long()
    got, width = _beside(got, best, "positions", torch.int32).long(), want.values.shape[1]
    _refuse((got < -1) | (got >= width) | ((got < 0) != (best < 0)), "positions", got, best)
    _refuse((got[:, 1:] >= 0) & (got[:, 1:] <= got[:, :-1]), "the order of positions", got[:, 1:], best[:, 1:])
    if got.numel() == 0:
        return
    # One more column stands for -1.
    values = torch.nn.functional.pad(want.values, (0, 1), value=-inf)
    margins = torch.nn.functional.pad(LOGIT_MARGIN * want.magnitudes, (0, 1))
    ours, theirs = got.where(got >= 0, width), best.where(best >= 0, width)
    kth, where = values.gather(1, theirs).where(best >= 0, inf).min(1, keepdim=True)
    is_close = (values - kth).abs() <= margins + margins.gather(1, theirs.gather(1, where))
    nothing = torch.zeros_like(is_close)
    picked, wanted = nothing.scatter(1, ours, True), nothing.scatter(1, theirs, True)
    _refuse((picked != wanted) & ~is_close, "whether [row, position] is picked", picked, wanted)
    if scores is not None:
        scores = _beside(scores, best, "scores", torch.float32).double()
        values = values.gather(1, ours)
        _within(scores, values, margins.gather(1, ours) + _rounding(values.abs(), torch.float32), "scores")


def attention(out: Tensor, want: Attention, *, lse: Tensor | None = None, max: Tensor | None = None) -> float:
    """Returns the worst relative L2 error of a row and head."""
    l2_margin, element_margin = ATTENTION_MARGINS[out.dtype]
    floor, got = _underflow(out.dtype), _beside(out, want.out, "out").double()
    widening = _widening(want, lambda each: (each.out - want.out).abs())
    _within(got, want.out, element_margin * want.magnitudes + widening + floor, "out")
    errors, norms = (got - want.out).norm(dim=-1), want.out.norm(dim=-1)
    bound = l2_margin * norms + _widening(want, lambda each: (each.out - want.out).norm(dim=-1))
    _within(errors, torch.zeros_like(errors), bound + floor * got.shape[-1] ** 0.5, "the L2 error of out")
    if lse is not None:
        _logarithm(lse, want, "lse")
    if max is not None:
        _logarithm(max, want, "max")
    return _worst(errors / norms)


def merged(out: Tensor, lse: Tensor, want: Attention) -> float:
    """`merge_partials` works in fp32 and rounds once. Returns the worst error as a share of its bound."""
    _logarithm(lse, want, "lse")
    margin = MERGE_MARGIN * want.magnitudes
    bound = margin + _rounding(want.out.abs() + margin, out.dtype)
    return _within(_beside(out, want.out, "out").double(), want.out, bound, "out")


def verify(op: Callable[..., Any], result: Any, /, *args: Any, rows: Rows = None, **kwargs: Any) -> float:
    """Holds `result = op(*args, **kwargs)` against the oracle, in all rows or in `rows`.

    Returns what the op's comparer returns, or 0 for an exact op. For `store`, compare with `oracle.store` on a copy.
    """
    return verifier(op, *args, rows=rows, **kwargs)(result)


def verifier(op: Callable[..., Any], /, *args: Any, rows: Rows = None, **kwargs: Any) -> Callable[[Any], float]:
    """`verify` for several results of the same call. The oracle runs once, now."""
    name = op.__name__
    if name == "store":
        raise ValueError("op must have a result, got store: run oracle.store on a copy of the cache and compare bytes")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    reference = getattr(oracle, "indexer_logits" if name == "indexer_topk" else name)
    accepted = inspect.signature(reference).parameters
    want = reference(**{key: value for key, value in {**bound.arguments, "rows": rows}.items() if key in accepted})

    def verify_result(result: Any) -> float:
        got = oracle.reachable(*result) if isinstance(result, tuple) else oracle.reachable(result)
        if rows is not None and "rows" in accepted:
            got = [each[torch.as_tensor(rows, dtype=torch.long).to(each.device)] for each in got]
        return _apply_rule(name, got, want, bound.arguments)

    return verify_result


def _apply_rule(name: str, got: Sequence[Tensor], want: Any, given: dict[str, Any]) -> float:
    if name == "indexer_logits":
        _beside(got[0], want.values, "logits", given["out_dtype"])
        return logits(got[0], want, clean=given["clean"])
    if name == "sparse_attention":
        _beside(got[0], want.out, "out", given["q"].dtype)
        asked = [key for key in ("lse", "max") if given[f"return_{key}"]]
        return attention(got[0], want, **dict(zip(asked, got[1:], strict=True)))
    if name == "merge_partials":
        return merged(got[0], got[1], want)
    if name == "indexer_topk":
        picks(got[0], want, given["k"], got[1] if given["return_scores"] else None)
    elif name == "gather":
        exact(got[0], want.float().to(given["dtype"]), "values")
    elif name == "quantize_query":
        same_bits(got[0], want[0], "q")
        exact(got[1], want[1], "weights")
    else:
        for index, each in enumerate(got):
            exact(each, want[index] if isinstance(want, tuple) else want, f"result {index}" if index else "result")
    return 0.0


def _logarithm(got: Tensor, want: Attention, name: str) -> None:
    values = getattr(want, name)
    widening = _widening(want, lambda each: (getattr(each, name) - values).abs())
    got = _beside(got, values, name, torch.float32).double()
    _within(got, values, LSE_ABSOLUTE + LSE_RELATIVE * values.abs() + widening, name)


def _widening(want: Attention, distance: Callable[[Attention], Tensor]) -> Tensor | float:
    """How far the permitted rounding of the keys moves a result."""
    return torch.stack([distance(each) for each in want.rounded]).amax(0) if want.rounded else 0.0


def _rounding(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return magnitudes * torch.finfo(dtype).eps / 2 + _underflow(dtype)


def _underflow(dtype: torch.dtype) -> float:
    """Half of fp16's smallest step. The wider types may flush their subnormals to zero."""
    return 2.0**-25 if dtype == torch.float16 else torch.finfo(dtype).smallest_normal


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float().double() if tensor.itemsize == 1 else tensor.double()


def _beside(got: Tensor, want: Tensor, name: str, dtype: torch.dtype | None = None) -> Tensor:
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)}, expected {list(want.shape)}")
    if dtype is not None and got.dtype != dtype:
        raise Mismatch(f"{name} is {got.dtype}, expected {dtype}")
    return got.to(want.device)


def _within(got: Tensor, want: Tensor, bound: Tensor, name: str) -> float:
    """Finite values lie within the bound, and the others match exactly."""
    shares = ((got - want).abs() / bound).where(want.isfinite(), inf)
    shares = shares.where((got != want) & ~(got.isnan() & want.isnan()), 0).nan_to_num(inf, inf)
    _refuse(shares > 1, name, got, want, shares, bound)
    return _worst(shares)


def _worst(shares: Tensor) -> float:
    return float(shares.nan_to_num(0, 0).max()) if shares.numel() else 0.0


def _refuse(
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
