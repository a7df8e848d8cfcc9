"""The outcome of selection. Running an op, its errors and `explain` all read this one record."""

from dataclasses import dataclass
from typing import Any

from sieveops._dispatch.interface import Combination


@dataclass(frozen=True)
class Candidate:
    name: str
    supported: bool
    reasons: tuple[str, ...]
    priority: int = 0


@dataclass(frozen=True)
class Explanation:
    """Which backend runs a call, and why the others do not.

    Attributes:
        backend: its name, or None. A composite whose parts run on different backends joins their names with "+".
        override: the override in force, or "".
        parts: a composite's parts, unless a backend runs it fused.
    """

    combination: Combination
    backend: str | None
    candidates: tuple[Candidate, ...]
    override: str = ""
    parts: tuple["Explanation", ...] = ()

    def to_json(self) -> dict[str, Any]:
        candidates = [
            {"name": candidate.name, "supported": candidate.supported, "reasons": list(candidate.reasons)}
            for candidate in self.candidates
        ]
        return {"backend": self.backend, "candidates": candidates}

    def __str__(self) -> str:
        forced = f" ({self.override})" if self.override else ""
        lines = [f"{self.combination.op} on {self.combination.hardware.name}: {self.backend or 'no backend'}{forced}"]
        width = max((len(candidate.name) for candidate in self.candidates), default=0)
        for candidate in self.candidates:
            mark = "*" if candidate.name == self.backend else " "
            verdict = f"yes, priority {candidate.priority}" if candidate.supported else "no"
            lines.append(f"{mark} {candidate.name:{width}}  {verdict:17}  {'; '.join(candidate.reasons)}".rstrip())
        lines += [f"    {line}" for part in self.parts for line in f"part {part}".splitlines()]
        return "\n".join(lines)

    __repr__ = __str__
