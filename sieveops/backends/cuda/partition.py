"""The SMs on which the current stream's kernels run: the whole GPU, or a green context's share of it.

A share holds fewer blocks at once and may refuse large clusters, so launches are planned for each partition.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from sieveops._dispatch.prepared import Prepared
from sieveops._torch_internals import current_raw_stream
from sieveops.backends.cuda.driver import call_driver, primary_context, stream_of

Call = TypeVar("Call")
_FIRST_DRIVER_WITH_GREEN_CONTEXTS = 12040


@dataclass(frozen=True, eq=False)
class Partition:
    device: int
    sms: int
    context: Any  # the driver's


def current_partition(device: int) -> Partition:
    return _finder(device)()


def prepared_by_partition(prepare: Callable[[Call, Partition], Callable[[Call], None]]) -> Prepared[Call]:
    """`Prepared`, for a launch that also depends on the partition. The call must have an `out`."""

    def prepare_for_any(first: Any) -> Callable[[Call], None]:
        find, runs = _finder(first.out.get_device()), dict[Partition, Callable[[Call], None]]()

        def run(call: Call) -> None:
            partition = find()
            if partition not in runs:
                runs[partition] = prepare(call, partition)
            runs[partition](call)

        return run

    return Prepared(prepare_for_any)


@cache
def _finder(device: int) -> Callable[[], Partition]:
    """A stream's handle does not tell: the null stream follows the current context, and freed handles come again."""
    from cuda.bindings import driver

    whole = Partition(device, torch.cuda.get_device_properties(device).multi_processor_count, primary_context(device))
    if call_driver(driver.cuDriverGetVersion) < _FIRST_DRIVER_WITH_GREEN_CONTEXTS:
        return lambda: whole
    green_context_of, shares = driver.cuStreamGetGreenCtx, dict[int, Partition]()

    def find() -> Partition:
        status, green = green_context_of(stream_of(current_raw_stream(device)))
        if status or not int(green):  # it fails in a thread that has no context yet
            return whole
        context = call_driver(driver.cuCtxFromGreenCtx, green)
        identity = int(call_driver(driver.cuCtxGetId, context))
        if identity not in shares:
            sms = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            resource = call_driver(driver.cuGreenCtxGetDevResource, green, sms)
            shares[identity] = Partition(device, resource.sm.smCount, context)
        return shares[identity]

    return find
