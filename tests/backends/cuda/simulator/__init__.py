"""Runs `cuda_sm90`'s kernels on CPU tensors, by interpreting their PTX. See docs/kernels/simulator.md."""

import ctypes
import random
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import sieveops as so
from sieveops._dispatch import hardware
from sieveops.backends.cuda import launch, partition
from tests.backends.cuda.simulator.kernel import Kernel, KernelFault

__all__ = ["KernelFault", "simulated_h100"]

_M_PERTURB = -6  # glibc fills what it allocates with this setting's complement


class Gpu:
    """`launches` lists the spec of every kernel that has run."""

    def __init__(self, seed):
        self.random, self.launches = random.Random(seed), []
        self._storages, self._about_to_be_used = {}, []

    def note(self, tensor):
        """A kernel may use any live tensor whose address was asked for, and a temporary until the next launch."""
        storage = tensor.untyped_storage()
        self._storages[storage.data_ptr()] = (StorageWeakRef(storage), storage.nbytes())
        self._about_to_be_used.append(storage)

    @contextmanager
    def allocations(self):
        self._storages = {start: each for start, each in self._storages.items() if not each[0].expired()}
        yield [(start, size) for start, (_, size) in self._storages.items() if start and size]
        self._about_to_be_used.clear()


@contextmanager
def simulated_h100(sms=132, seed=0):
    """Makes the CPU an H100 with so many SMs. `seed` orders its blocks, warps and copies. Gives a `Gpu`."""
    gpu, data_ptr, mallopt = Gpu(seed), torch.Tensor.data_ptr, ctypes.CDLL(None).mallopt
    whole, real = partition.Partition(-1, sms, None), hardware.Hardware

    def forget_choices():
        for cached in (hardware.probe, launch.load):
            cached.cache_clear()
        so.reload_env()

    def raw_empty(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    so.dispatch.backends()
    allocators = [
        each for name, each in sys.modules.items() if "backends.cuda" in name and hasattr(each, "raw_gpu_empty")
    ]
    with ExitStack() as stack:
        stack.callback(forget_choices)
        stack.callback(mallopt, _M_PERTURB, 0)
        for owner, name, value in (
            (hardware, "Hardware", lambda name, kind: real("sm90" if name == "cpu" else name, kind)),
            *((module, "raw_gpu_empty", raw_empty) for module in allocators),
            (partition, "_finder", lambda _: lambda: whole),
            (launch, "Kernel", lambda spec, _: Kernel(spec, gpu)),
            (torch.Tensor, "data_ptr", lambda tensor: (gpu.note(tensor), data_ptr(tensor))[1]),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        forget_choices()
        mallopt(_M_PERTURB, 0x80)  # so that scratch holds huge values until a kernel writes it
        yield gpu
