"""Lets vLLM's wheel run without its compiled code, which is built for another PyTorch. vLLM loads it as a platform.

None of this concerns attention, and calling a compiled op that has no stand-in is an error. So a run also shows that
the plugin needs none of them.
"""

import dis
import functools
import os
import sys
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import torch

LIBRARIES = ["_C_stable_libtorch", "_moe_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3))]


@functools.cache
def install():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        return "tests.integrations.vllm.cpu_platform.Platform"
    if find_spec(f"vllm.{LIBRARIES[0]}") is None:
        sys.modules.update({f"vllm.{name}": ModuleType(name) for name in LIBRARIES})
        torch.ops._C, torch.ops._moe_C = CompiledOps(), CompiledOps()
        # It warms up other models' kernels, and imports their libraries to do so.
        warm_up = sys.modules["vllm.model_executor.warmup.kernel_warmup"] = ModuleType("kernel_warmup")
        warm_up.kernel_warmup = lambda worker: None
    if not hasattr(torch.accelerator, "empty_host_cache"):  # an engine calls it as it shuts down
        torch.accelerator.empty_host_cache = lambda: None
    return None


class Absent:
    def __init__(self, name):
        self.name, self.default, self.out = name, self, self

    def __call__(self, *args, **kwargs):
        if "support" in self.name:
            return False
        raise NotImplementedError(f"vLLM called its compiled op {self.name}")


class CompiledOps:
    def __getattr__(self, name):
        # vLLM names many ops that it never calls, and must yet be told the truth when it asks with `hasattr`.
        caller = sys._getframe(1)
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] not in ("LOAD_ATTR", "LOAD_METHOD") or name[0] == "_":
            raise AttributeError(name)
        return Absent(name)

    def weak_ref_tensor(self, tensor):
        return tensor

    def get_cuda_view_from_cpu_tensor(self, pinned):
        storage = pinned.untyped_storage()
        memory = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1", "version": 3}
        mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory, owner=pinned), device="cuda")
        return mapped.view(pinned.dtype).as_strided(pinned.shape, pinned.stride(), pinned.storage_offset())
