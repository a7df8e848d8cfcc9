"""One row of a run, and its form in the JSON."""

import json
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, get_args, get_origin

_KINDS = {
    str: "text",
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}
_LARGEST = 1e18


@dataclass
class Record:
    """Times are microseconds; a failed row has an `error`.

    Attributes:
        peer: the fastest of `peer_times`.
        seconds: what the row cost the run, with its set-up and checks.
        target, gate, verdict: kept for files of release 0.1.0 and their readers. A new row's verdict is "FAILED" or "".
    """

    name: str
    backend: str
    ran_on: str | None = None
    microseconds: float | None = None
    scratch_bytes: int | None = None
    error: str | None = None
    peer: str | None = None
    peer_microseconds: float | None = None
    peer_error: str | None = None
    limit: float | None = None
    target: float | None = None
    gate: bool = False
    verdict: str = ""
    peer_times: dict[str, float] = field(default_factory=dict)
    seconds: float | None = None

    @property
    def speedup(self) -> float | None:
        if self.error or not self.microseconds or not self.peer_microseconds:
            return None
        return self.peer_microseconds / self.microseconds

    @property
    def over_limit(self) -> float | None:
        return self.microseconds / self.limit if self.microseconds and self.limit else None

    @classmethod
    def from_json(cls, row: Any, where: str) -> "Record":
        require(where, row, dict[str, Any])
        given = [each for each in fields(cls) if each.name in row or each.default is each.default_factory is MISSING]
        return cls(**{each.name: require(f"{where}.{each.name}", row.get(each.name), each.type) for each in given})

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "speedup": self.speedup, "verdict": "FAILED" if self.error else self.verdict}


def require(where: str, value: Any, kind: Any) -> Any:
    """Returns a value from a JSON file if it is of the annotated kind. No number in one is negative."""
    if kind is Any or (value is None and type(None) in get_args(kind)):
        return value
    plain = get_args(kind)[0] if type(None) in get_args(kind) else get_origin(kind) or kind
    if type(value) is not plain and (plain, type(value)) != (float, int):
        raise ValueError(f"{where} must be {_KINDS[plain]}, got {json.dumps(value):.40}")
    if plain in (int, float) and not 0 <= value <= _LARGEST:
        raise ValueError(f"{where} must be finite and not negative, got {json.dumps(value):.40}")
    if plain is dict:
        for key, item in value.items():
            require(f"{where}[{key!r}]", item, get_args(kind)[1])
    return value
