"""Loads compiled kernels and launches them on PyTorch's current stream."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sieveops._torch_internals import current_raw_stream
from sieveops.backends.cuda.jit import KernelSpec, cubin_for

_PARAMS_PADDING = 128  # the driver reads sizeof(Params), which alignment may round up


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def load(spec: KernelSpec, device: int) -> "Kernel":
    """The kernel on the current device, whose index is `device`. The first call compiles it if need be."""
    return Kernel(spec, device)


class _LaunchStates(threading.local):
    def __init__(self) -> None:
        self.by_cluster: dict[int, tuple[Any, ...]] = {}


class Kernel:
    """A loaded kernel.

    Launches may begin while the stream's previous kernel still runs, so every kernel must call `wait_for_inputs()`
    before it touches global memory.
    """

    def __init__(self, spec: KernelSpec, device: int) -> None:
        from cuda.bindings import driver

        self._driver, self._name, self._device = driver, spec.name, device
        self._params = struct.Struct(spec.params)
        self._per_thread = _LaunchStates()
        properties = torch.cuda.get_device_properties(device)
        self._bind_context()
        module = self._call(driver.cuModuleLoadData, cubin_for(spec, f"sm{properties.major}{properties.minor}"))
        self._function = self._call(driver.cuModuleGetFunction, module, spec.name.encode())
        self._lift_limits()

    def launch(
        self, grid: tuple[int, int, int], threads: int, shared_bytes: int, *params: Any, cluster: int = 1
    ) -> None:
        """Launches with `params` as the fields of `Params`, in clusters of `cluster` blocks along x."""
        state = self._per_thread.by_cluster.get(cluster) or self._new_state(cluster)
        config, buffer, pointers = state[0], state[1], state[2]
        self._params.pack_into(buffer, 0, *params)
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.hStream = _stream(current_raw_stream(self._device))
        (status,) = self._driver.cuLaunchKernelEx(config, self._function, pointers, 0)
        if status:
            raise RuntimeError(f"launching {self._name} on grid {grid} failed with {status.name}")

    def resident_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        """How many clusters of this size the device runs at once: a cluster cannot span two groups of SMs."""
        config = self._config([self._cluster_attribute(cluster)])
        config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, threads, shared_bytes
        self._bind_context()
        return int(self._call(self._driver.cuOccupancyMaxActiveClusters, self._function, config))

    def _new_state(self, cluster: int) -> tuple[Any, ...]:
        """A launch releases the GIL while the driver reads these buffers, so each thread has its own."""
        self._bind_context()
        overlap = self._driver.CUlaunchAttribute()
        overlap.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = self._config([overlap, self._cluster_attribute(cluster)] if cluster > 1 else [overlap])
        buffer = ctypes.create_string_buffer(self._params.size + _PARAMS_PADDING)
        pointers = ctypes.c_void_p(ctypes.addressof(buffer))
        state = (config, buffer, ctypes.addressof(pointers), pointers)
        self._per_thread.by_cluster[cluster] = state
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
        available = self._call(driver.cuDeviceGetAttribute, most, self._call(driver.cuDeviceGet, self._device))
        static = self._call(driver.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function)
        for name, value in (
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, available - static),
            (names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
        ):
            self._call(driver.cuFuncSetAttribute, self._function, name, value)

    def _bind_context(self) -> None:
        """A thread that has made no CUDA call yet has no current context."""
        driver = self._driver
        if not int(self._call(driver.cuCtxGetCurrent)):
            device = self._call(driver.cuDeviceGet, self._device)
            self._call(driver.cuCtxSetCurrent, self._call(driver.cuDevicePrimaryCtxRetain, device))

    def _call(self, function: Any, *arguments: Any) -> Any:
        result = function(*arguments)
        if result[0]:
            raise RuntimeError(f"{function.__name__} failed for {self._name} with {result[0].name}")
        return result[-1]


@cache
def _stream(handle: int) -> Any:
    from cuda.bindings import driver

    return driver.CUstream(handle)
