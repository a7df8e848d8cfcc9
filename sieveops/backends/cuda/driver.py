"""Small conveniences over the CUDA driver's bindings, which are imported only when first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


def call_driver(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    if result[0]:
        raise RuntimeError(f"{function.__name__} failed with {result[0].name}")
    return result[-1]


@cache
def stream_of(handle: int) -> Any:
    from cuda.bindings import driver

    return driver.CUstream(handle)


@cache
def primary_context(device: int) -> Any:
    """The one that PyTorch uses."""
    from cuda.bindings import driver

    return call_driver(driver.cuDevicePrimaryCtxRetain, call_driver(driver.cuDeviceGet, device))


@contextmanager
def inside(context: Any) -> Iterator[None]:
    from cuda.bindings import driver

    call_driver(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call_driver(driver.cuCtxPopCurrent)
