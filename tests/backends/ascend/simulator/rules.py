"""Watches the PyTorch ops that a sieveops op runs, and raises on what an NPU lacks or must be spared."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sieveops import PagedCache
from sieveops._ops.op import Op

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}
_SHAPE_ONLY = {*_ALLOCATIONS, aten.new_zeros, aten.new_full, aten.zeros_like, aten.full_like}
_INDEXING = {aten.index, aten.index_put_, aten.index_put}
_ROW_ACCESS = {aten.index_select, aten.index_put_}


class Violation(RuntimeError):
    """An op did something that it must not do on an NPU."""


def _tensors(*values: object) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(*value)


class Rules(TorchDispatchMode):
    active = 0

    def __init__(self, chip: str, caches: list[PagedCache]) -> None:
        super().__init__()
        self._is_a5 = chip == "a5"
        planes = [plane for cache in caches for plane in cache.planes[: len(cache.layout.token_planes)]]
        self._cache_memory = {plane.untyped_storage().data_ptr() for plane in planes if plane.numel()}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default and args[0].dim():
            raise Violation("a tensor made from host data needs a blocking copy")
        if op.namespace != "aten" or op.is_view:
            return op(*args, **kwargs)
        inputs = [] if op.overloadpacket in _SHAPE_ONLY else list(_tensors(*args, *kwargs.values()))
        self._check_inputs(op, args, inputs)
        Rules.active += 1
        try:
            result = op(*args, **kwargs)
        finally:
            Rules.active -= 1
        for tensor in (*inputs, *_tensors(result)):
            if tensor.dtype == torch.float64 and tensor.dim():
                raise Violation(f"{op} uses float64")
            if tensor.dtype == torch.float8_e4m3fn and not self._is_a5 and op.overloadpacket not in _ALLOCATIONS:
                raise Violation(f"{op} computes on fp8, which A2 and A3 lack")
        return result

    def _check_inputs(self, op, args, inputs: list[Tensor]) -> None:
        packet = op.overloadpacket
        if packet in _INDEXING:
            synchronises = any(index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            synchronises = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        if synchronises:
            raise Violation(f"{op} synchronises with the host")
        if packet is aten.topk and not self._is_a5 and args[0].cpu().isneginf().any():
            raise Violation("topk on -inf faults on A2 and A3")
        for tensor in inputs:
            in_cache = tensor.untyped_storage().data_ptr() in self._cache_memory
            if in_cache and not (packet in _ROW_ACCESS and tensor.is_contiguous()):
                raise Violation(f"{op} would copy a cache")


@contextmanager
def enforced(chip: str) -> Iterator[None]:
    """Puts every sieveops op under the rules, and leaves the tests' own tensor code free."""
    run = Op._run_eagerly

    def run_under_rules(self, call, *args, **kwargs):
        values = (getattr(call, field.name) for field in dataclasses.fields(call))
        # A composite's parts are under its rules already.
        with (
            Rules(chip, [each for each in values if isinstance(each, PagedCache)]),
            mock.patch.object(Op, "_run_eagerly", run),
        ):
            return run(self, call, *args, **kwargs)

    with mock.patch.object(Op, "_run_eagerly", run_under_rules):
        yield
