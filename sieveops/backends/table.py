"""A built-in backend as a table: for each op, what runs it and the features that it has implemented."""

from collections.abc import Callable, Mapping
from typing import Any

from sieveops.dispatch import Backend


class Serves:
    """One row of the table. `run` is a plain function of the op's record, or a `Prepared` one."""

    def __init__(self, run: Callable[[Any], None], *features: str) -> None:
        self.run, self.features = run, frozenset(features)


class TableBackend(Backend):
    def __init__(self, ops: Mapping[str, Serves]) -> None:
        self._features = {op: row.features for op, row in ops.items()}
        self.features = frozenset[str]().union(*self._features.values())
        for op, row in ops.items():
            setattr(self, op, row.run)

    def features_of(self, op: str) -> frozenset[str]:
        return self._features.get(op, frozenset())
