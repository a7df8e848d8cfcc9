"""Reduces a call to all that its checks and its choice of backend depend on, so that a repeat can skip both."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

from sieveops._ops.kinds import BATCH, CACHE, NORM, ROTARY, SCALAR, TENSOR, Kind, kind_of


def _getter(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda call: (getattr(call, names[0]),) if names else ()


class Signature:
    """Reads every field of one type of call record, so a new argument cannot be overlooked."""

    def __init__(self, record: Any) -> None:
        kinds = {field.name: kind_of(field.type) for field in dataclasses.fields(record)}

        def named(*wanted: Kind) -> list[str]:
            return [name for name, kind in kinds.items() if kind in wanted]

        self.names = list(kinds)
        self.values = _getter(self.names)
        self.objects = _getter(named(TENSOR, CACHE, BATCH, NORM, ROTARY))
        self._norms, self._rotaries = named(NORM), named(ROTARY)
        self._scalars, self._tensors, self._caches, self._batches = (
            _getter(named(kind)) for kind in (SCALAR, TENSOR, CACHE, BATCH)
        )

    def of(self, call: Any) -> Hashable:
        """Raises AttributeError or TypeError, now or when hashed, for an argument of an unusual type."""
        scalars, tensors = self._scalars(call), self._tensors(call)
        key: list[Any] = [*scalars, *map(type, scalars)]  # 1, 1.0 and True are equal, yet not equally valid
        for cache in self._caches(call):
            if cache is None:
                key.append(None)
            else:
                cache._follow_planes()
                key += (cache._signature, cache.planes[0].requires_grad or cache.planes[-1].requires_grad)
        for batch in self._batches(call):
            if batch is None:
                key.append(None)
            else:
                key += (batch.max_length, batch.is_causal, batch.compress_ratio)
                tensors += (batch.lengths, batch.block_table, batch.cu_seqlens_q, batch.starts)
        for name in self._norms:
            if (norm := getattr(call, name)) is not None:
                key += (name, norm.eps, norm.center)
                tensors += (norm.weight, norm.bias)
        for name in self._rotaries:
            if (rotary := getattr(call, name)) is not None:
                key += (name, rotary.offset, rotary.interleaved, rotary.inverse)
                tensors += (rotary.table, rotary.positions)
        for each in tensors:
            if each is None:
                key.append(None)
            else:
                key += (type(each), each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
        return tuple(key)
