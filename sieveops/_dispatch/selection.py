"""Chooses the backend for a combination."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from sieveops._data.formats import FORMATS
from sieveops._dispatch import registry
from sieveops._dispatch.explanation import Candidate, Explanation
from sieveops._dispatch.interface import Backend, Combination, Support, UnsupportedError
from sieveops._dispatch.overrides import AUTO, Strength, override_for, read_environment, scoped
from sieveops._dispatch.record import RECORDS

Kernel = Callable[[Any], None]
Parts = Callable[[Combination], Sequence[Combination]]

_MAX_CHOICES = 1 << 14
_log = logging.getLogger("sieveops")
_choices: dict[tuple[Any, ...], Kernel | None] = {}
_warned: set[tuple[str, str]] = set()
plans: dict[Any, Any] = {}  # the ops' memory of whole calls, which must go when the choices behind it do


def _forget_choices() -> None:
    _choices.clear()
    plans.clear()


registry.on_change.append(_forget_choices)


def reload_env() -> None:
    """Reads the `SIEVEOPS_` variables again, and forgets every cached choice of backend."""
    read_environment()
    _forget_choices()


def select(
    combination: Combination, backend: str | None, parts: Parts | None = None, composite: str | None = None
) -> Kernel | None:
    """The method that runs a call, or None for the composite form of an op that has `parts`."""
    key = (combination, backend, scoped.get(), composite)
    try:
        return _choices[key]
    except (KeyError, TypeError):
        pass  # An unhashable `backend` gets its clear error below.
    explanation = resolve(combination, backend, parts, composite)
    if explanation.backend is None:
        raise UnsupportedError(_refusal(explanation))
    kernel = None
    if not explanation.parts:
        kernel = getattr(registry.backends()[explanation.backend], combination.op)
        _warn_if_slow(explanation)
    if len(_choices) >= _MAX_CHOICES:
        _choices.clear()
    _choices[key] = kernel
    return kernel


def resolve(
    combination: Combination, backend: str | None, parts: Parts | None = None, composite: str | None = None
) -> Explanation:
    if parts and (pieces := parts(combination)):
        return _resolve_composite(combination, backend, pieces)
    override = override_for(combination.op, backend, composite)
    candidates = _candidates(combination)
    chosen = next(filter(None, (_best(candidates, group) for group in override.groups)), None)
    return Explanation(combination, chosen, candidates, override.source)


def ask(backend: Backend, combination: Combination) -> Support:
    """A backend's answer, with the refusals that dispatch makes on its behalf."""
    if not backend.implements(combination.op):
        return Support.no(f"does not implement {combination.op}")
    if unknown := combination.features - backend.features_of(combination.op):
        return Support.no(f"does not declare the feature {', '.join(sorted(unknown))}")
    if unknown := _elements_read(combination) - frozenset(backend.elements):
        return Support.no(f"does not decode {', '.join(sorted(unknown))} elements")
    try:
        support = backend.supports_combination(combination)
        if not isinstance(support, Support):
            raise TypeError(f"expected a Support, got {support!r}")
    except ImportError as error:
        return Support.no(f"an import failed: {error}")
    except Exception as error:
        warnings.warn(f"sieveops skips the broken backend {backend.name!r}: {error!r}", RuntimeWarning, stacklevel=2)
        return Support.no(f"supports_combination raised {error!r}")
    return support


def _elements_read(combination: Combination) -> frozenset[str]:
    caches = (combination.cache, combination.extra_cache) if RECORDS[combination.op].reads_elements else ()
    return frozenset().union(*(FORMATS[cache.format].layout(cache.dim).elements for cache in caches if cache))


def _candidates(combination: Combination) -> tuple[Candidate, ...]:
    answers = ((name, ask(backend, combination)) for name, backend in registry.backends().items())
    return _ranked([Candidate(name, answer.supported, answer.reasons, answer.priority) for name, answer in answers])


def _ranked(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: (not candidate.supported, -candidate.priority)))


def _best(ranked: Sequence[Candidate], group: tuple[str, ...]) -> str | None:
    return next((each.name for each in ranked if each.supported and (each.name in group or AUTO in group)), None)


def _resolve_composite(combination: Combination, backend: str | None, pieces: Sequence[Combination]) -> Explanation:
    op = combination.op
    override = override_for(op, backend, op)
    fused = _candidates(combination)
    parts = tuple(resolve(piece, backend, composite=op) for piece in pieces)
    candidates = _ranked([_fused_or_by_parts(combination, candidate, parts) for candidate in fused])
    names = [part.backend for part in parts if part.backend]
    by_parts = "+".join(dict.fromkeys(names)) if len(names) == len(parts) else None

    # A fused form would hide a part's override from it.
    if not any(override_for(piece.op, backend, op).is_stronger_than(override) for piece in pieces):
        for group in override.groups:
            # A backend that can only be forced, with a negative priority, must not win by being the one fused form.
            eligible = [each for each in fused if AUTO not in group or each.priority >= 0]
            if chosen := _best(eligible, group):
                return Explanation(combination, chosen, candidates, override.source)
            if by_parts and any(name in group for name in names):
                break
    source = (
        override.source if override.strength > Strength.NONE else next(filter(None, (p.override for p in parts)), "")
    )
    return Explanation(combination, by_parts, candidates, source, parts)


def _fused_or_by_parts(combination: Combination, fused: Candidate, parts: Sequence[Explanation]) -> Candidate:
    if fused.supported:
        return fused
    own = [next(each for each in part.candidates if each.name == fused.name) for part in parts]
    backend, op = registry.backends()[fused.name], combination.op
    has_fused_form = backend.implements(op)
    if all(each.supported for each in own):
        notes = tuple(f"not fused: {reason}" for reason in fused.reasons if has_fused_form)
        return Candidate(fused.name, True, notes, min(each.priority for each in own))
    reasons = [reason for each in own if not each.supported for reason in each.reasons]
    if has_fused_form and combination.features <= backend.features_of(op):  # or else only its parts could serve
        reasons = list(fused.reasons)
    return Candidate(fused.name, False, tuple(dict.fromkeys(reasons)))


def _refusal(explanation: Explanation) -> str:
    able = [candidate.name for candidate in explanation.candidates if candidate.supported]
    subject = f"the backend forced by {explanation.override} cannot" if explanation.override else "no backend can"
    return (
        f"{subject} run this {explanation.combination.op} call. "
        f"Backends that could: {', '.join(able) or 'none'}.\n{explanation}"
    )


def _warn_if_slow(explanation: Explanation) -> None:
    combination = explanation.combination
    if explanation.backend != "torch" or combination.hardware.device_type == "cpu":
        return
    if "torch" in explanation.override.lower():
        return
    why = "; ".join(f"{each.name}: {', '.join(each.reasons)}" for each in explanation.candidates if not each.supported)
    if (combination.op, why) not in _warned:
        _warned.add((combination.op, why))
        _log.warning("%s runs on the slow torch backend on %s. %s", combination.op, combination.hardware.name, why)
