"""Loads compiled kernels and launches them on PyTorch's current stream."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sieveops._torch_internals import current_raw_stream
from sieveops.backends.cuda.driver import call_driver, inside, primary_context, stream_of
from sieveops.backends.cuda.jit import KernelSpec, cubin_for
from sieveops.backends.cuda.params import Values
from sieveops.backends.cuda.partition import Partition, current_partition


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, whose vectors may be read 16 bytes at a time and whose strides fit 32 bits."""
    strides = (stride * tensor.itemsize for stride in tensor.stride()[:-1])
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride % 16 == 0 and stride < 2**32 for stride in strides)
    return tensor if is_aligned else tensor.new_empty(tensor.shape).copy_(tensor)


def multiprocessors(device: int) -> int:
    """How many SMs the current stream may use."""
    return current_partition(device).sms


@cache
def load(spec: KernelSpec, device: int) -> "Kernel":
    """The kernel on the current device, whose index is `device`. The first call compiles it if need be."""
    return Kernel(spec, device)


class _LaunchState:
    """What the driver reads in a launch. It releases the GIL meanwhile, so each thread has its own."""

    def __init__(self, config: Any, params_bytes: int) -> None:
        self.config = config
        self.configured_for: tuple[Any, ...] = ()  # setting the config's fields takes longer than comparing them
        self.params = ctypes.create_string_buffer(params_bytes)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self.params))
        self.arguments = ctypes.addressof(self._arguments)


class _LaunchStates(threading.local):
    def __init__(self) -> None:
        self.by_cluster: dict[int, _LaunchState] = {}


class Kernel:
    """A loaded kernel.

    Launches may begin while the stream's previous kernel still runs, so every kernel must call `wait_for_inputs()`
    before it touches global memory.
    """

    def __init__(self, spec: KernelSpec, device: int) -> None:
        from cuda.bindings import driver

        self._driver, self._name, self._device = driver, spec.name, device
        self._params = struct.Struct(f"={spec.params.format}")
        self._per_thread = _LaunchStates()
        properties = torch.cuda.get_device_properties(device)
        cubin = cubin_for(spec, f"sm{properties.major}{properties.minor}")
        with inside(primary_context(device)):  # which outlives any green context, and lends them its modules
            module = call_driver(driver.cuModuleLoadData, cubin)
            self._function = call_driver(driver.cuModuleGetFunction, module, spec.name.encode())
            self._lift_limits()

    def launch(
        self, grid: tuple[int, int, int], threads: int, shared_bytes: int, params: Values, cluster: int = 1
    ) -> None:
        """Launches with `params` from the spec's `Struct`, in clusters of `cluster` blocks along x."""
        state = self._per_thread.by_cluster.get(cluster) or self._new_state(cluster)
        self._params.pack_into(state.params, 0, *params)
        config, wanted = state.config, (grid, threads, shared_bytes, current_raw_stream(self._device))
        if wanted != state.configured_for:
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.blockDimX, config.sharedMemBytes, config.hStream = threads, shared_bytes, stream_of(wanted[-1])
            state.configured_for = wanted
        (status,) = self._driver.cuLaunchKernelEx(config, self._function, state.arguments, 0)
        if status:
            raise RuntimeError(f"launching {self._name} on grid {grid} failed with {status.name}")

    def resident_clusters(self, threads: int, shared_bytes: int, cluster: int, partition: Partition) -> int:
        """How many clusters of this size run at once, perhaps none: a cluster cannot span two groups of SMs."""
        config = self._config([self._cluster_attribute(cluster)])
        config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, threads, shared_bytes
        with inside(partition.context):
            status, count = self._driver.cuOccupancyMaxActiveClusters(self._function, config)
        if status and status != self._driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            raise RuntimeError(f"counting the resident clusters of {self._name} failed with {status.name}")
        return 0 if status else int(count)

    def _new_state(self, cluster: int) -> _LaunchState:
        self._bind_context()
        overlap = self._driver.CUlaunchAttribute()
        overlap.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = self._config([overlap, self._cluster_attribute(cluster)] if cluster > 1 else [overlap])
        state = self._per_thread.by_cluster[cluster] = _LaunchState(config, self._params.size)
        return state

    def _config(self, attributes: list[Any]) -> Any:
        config = self._driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _cluster_attribute(self, cluster: int) -> Any:
        attribute = self._driver.CUlaunchAttribute()
        attribute.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = cluster
        attribute.value.clusterDim.y = attribute.value.clusterDim.z = 1
        return attribute

    def _lift_limits(self) -> None:
        driver, names = self._driver, self._driver.CUfunction_attribute
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        available = call_driver(driver.cuDeviceGetAttribute, most, call_driver(driver.cuDeviceGet, self._device))
        static = call_driver(driver.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function)
        for name, value in (
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, available - static),
            (names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
        ):
            call_driver(driver.cuFuncSetAttribute, self._function, name, value)

    def _bind_context(self) -> None:
        """A thread that has made no CUDA call yet has no current context."""
        if not int(call_driver(self._driver.cuCtxGetCurrent)):
            call_driver(self._driver.cuCtxSetCurrent, primary_context(self._device))
