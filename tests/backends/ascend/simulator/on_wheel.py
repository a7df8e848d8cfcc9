"""Runs `npu:0` tensors through the real torch_npu wheel, over the libraries that `cann_stubs` builds.

torch_npu allocates, views, dispatches and runs its compiled wrappers. Below those, the modelled kernels compute. The
aten kernels that torch_npu registers are replaced by the CPU's on the same memory. An aten op that it lacks keeps its
fallback through the host, which the rules then refuse.
"""

import ctypes
import os
import warnings
from functools import cache, partial

import torch
from torch import Tensor

from tests.backends.ascend.simulator import cann_stubs
from tests.backends.ascend.simulator.kernels import Kernels, require
from tests.backends.ascend.simulator.rules import Rules, Violation

CHIP_OF_SOC = {"Ascend910B3": "a2", "Ascend910_9391": "a3", "Ascend950PR_9599": "a5"}
SOC, CANN = os.environ.get("SIMULATED_SOC"), os.environ.get("SIMULATED_CANN")
_DTYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    4: torch.uint8,
    9: torch.int64,
    27: torch.bfloat16,
    36: torch.float8_e4m3fn,
}
_C_TYPES = {"int": ctypes.c_long, "bool": ctypes.c_bool, "float": ctypes.c_double, "str": ctypes.c_char_p}
_INVALID_PARAMETER = 161002
_NO_KERNEL = ("empty", "set_", "resize_", "as_strided", "record_stream", "is_pinned", "_pin_memory", "is_set_to")
_keep_alive = []


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_long),
        ("dtype", ctypes.c_long),
        ("offset", ctypes.c_long),
        ("shape", ctypes.c_long * 8),
        ("strides", ctypes.c_long * 8),
        ("data", ctypes.c_void_p),
    )


def _alias(address: int, dtype: torch.dtype, shape, strides) -> Tensor:
    """A CPU tensor on memory that someone else owns."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), elements * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def _on_host(tensor: Tensor) -> Tensor:
    return _alias(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _described(address: int | None) -> Tensor | None:
    if not address:
        return None
    it = _Descriptor.from_address(address)
    dtype = _DTYPES[it.dtype]
    return _alias((it.data or 0) + it.offset * dtype.itemsize, dtype, it.shape[: it.rank], it.strides[: it.rank])


def _decode(kind: str, value):
    if kind == "list":
        count = ctypes.c_long.from_address(value).value
        return [_described(address) for address in (ctypes.c_void_p * count).from_address(value + 8)]
    return _described(value) if kind in ("tensor", "out") else value.decode() if kind == "str" else value


def _run_kernel(kernels: Kernels, kernel: str, *values) -> int:
    try:
        decoded = [
            (name, kind, _decode(kind, value))
            for (name, kind), value in zip(cann_stubs.parameters(kernel), values, strict=True)
        ]
        arguments = {name: value for name, kind, value in decoded if kind != "out"}
        results = kernels.run(cann_stubs.KERNELS[kernel][0], arguments)
        outs = [value for _, kind, value in decoded if kind == "out"]
        for out, result in zip(outs, results if isinstance(results, tuple) else [results], strict=False):
            require((out.shape, out.dtype) == (result.shape, result.dtype), f"a result allocated as {out.shape}")
            out.copy_(result)
    except Exception as error:  # It cannot cross the C frames; torch_npu raises with this text.
        (ctypes.c_char * 1024).in_dll(ctypes.CDLL("libascendcl.so"), "recent_error").value = repr(error).encode()[:1000]
        return _INVALID_PARAMETER
    return 0


def _run_aten(op, *args, **kwargs):
    originals = {}

    def to_host(value):
        if isinstance(value, Tensor) and value.device.type == "npu":
            alias = _on_host(value)
            if alias.numel() == 0:
                alias = alias.clone()
            originals[id(alias)] = (alias, value)
            return alias
        if isinstance(value, (list, tuple)):
            return [to_host(each) for each in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, (list, tuple)):
            return type(value)(map(to_device, value))
        if not isinstance(value, Tensor):
            return value
        result = originals[id(value)][1] if id(value) in originals else torch.empty(0, dtype=value.dtype, device="npu")
        if id(value) not in originals or result.shape != value.shape:
            _on_host(result.resize_(value.shape)).copy_(value)
        return result

    target = kwargs.get("device") or (args[0].device if op is torch.ops.aten.copy_.default else None)
    if Rules.active and target is not None:
        ends = [each.device.type for each in args[:2] if isinstance(each, Tensor) and each.dim()]
        if any(end != target.type for end in ends):
            raise Violation(f"{op} copies between the host and the device")
    result = op(*to_host(args), **{name: to_host(value) for name, value in kwargs.items()})
    return result if target is not None and target.type == "cpu" else to_device(result)


def _replace_aten_kernels() -> None:
    library = torch.library.Library("aten", "IMPL")
    _keep_alive.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name.startswith(_NO_KERNEL):
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "PrivateUse1"):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and not op.is_view:
                library.impl(name, partial(_run_aten, op), "PrivateUse1", allow_override=True)


@cache
def start() -> Kernels:
    """Brings up the device, once a process."""
    import torch_npu

    # So that no report or timing can pass for one from hardware.
    torch_npu.npu.get_device_name = lambda device=None: f"SIMULATED {SOC}"
    kernels = Kernels(CHIP_OF_SOC.get(SOC, "unknown"), CANN)
    for kernel in cann_stubs.KERNELS:
        types = [_C_TYPES.get(kind, ctypes.c_void_p) for _, kind in cann_stubs.parameters(kernel)]
        hook = ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(_run_kernel, kernels, kernel))
        _keep_alive.append(hook)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libopapi.so"), f"hook{kernel}")
        slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        _replace_aten_kernels()
    return kernels
