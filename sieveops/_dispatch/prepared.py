"""Lets a backend work out a launch once for all calls that differ only in their tensors' addresses and contents."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

Call = TypeVar("Call")
Narrow = Callable[[Tensor], Tensor]  # gives an int64 tensor's values, saturated, as contiguous int32
PrepareNarrow = Callable[[Tensor], Narrow]  # for tensors laid out like this one: of 1 to 3 axes, and not empty


class Prepared(Generic[Call]):
    """Makes an op's method of a function that takes a call and returns what runs it.

    What it returns is kept for later calls with the same shapes, strides, dtypes, device and scalars. So it must take
    every address from the call that it is given, and hold no tensor.

    With `prepare_narrow`, int64 indices are converted by the backend's one launch in place of PyTorch's two.
    """

    def __init__(
        self, prepare: Callable[[Call], Callable[[Call], None]], prepare_narrow: PrepareNarrow | None = None
    ) -> None:
        self.prepare, self.prepare_narrow = prepare, prepare_narrow

    def __call__(self, call: Call) -> None:
        self.prepare(call)(call)
