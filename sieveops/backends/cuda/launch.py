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
from sieveops.backends.cuda.params import Values


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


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
        self._bind_context()
        module = self._call(driver.cuModuleLoadData, cubin_for(spec, f"sm{properties.major}{properties.minor}"))
        self._function = self._call(driver.cuModuleGetFunction, module, spec.name.encode())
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
            config.blockDimX, config.sharedMemBytes, config.hStream = threads, shared_bytes, _stream(wanted[-1])
            state.configured_for = wanted
        (status,) = self._driver.cuLaunchKernelEx(config, self._function, state.arguments, 0)
        if status:
            raise RuntimeError(f"launching {self._name} on grid {grid} failed with {status.name}")

    def resident_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        """How many clusters of this size the device runs at once: a cluster cannot span two groups of SMs."""
        config = self._config([self._cluster_attribute(cluster)])
        config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, threads, shared_bytes
        self._bind_context()
        return int(self._call(self._driver.cuOccupancyMaxActiveClusters, self._function, config))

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
