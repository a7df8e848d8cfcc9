"""Lets a backend work out a launch once for all calls that differ only in their tensors' addresses and contents."""

from collections.abc import Callable
from typing import Generic, TypeVar

Call = TypeVar("Call")


class Prepared(Generic[Call]):
    """Makes an op's method of a function that takes a call and returns what runs it.

    What it returns is kept for later calls with the same shapes, strides, dtypes, device and scalars. So it must take
    every address from the call that it is given, and hold no tensor.
    """

    def __init__(self, prepare: Callable[[Call], Callable[[Call], None]]) -> None:
        self.prepare = prepare

    def __call__(self, call: Call) -> None:
        self.prepare(call)(call)
