"""vLLM's CPU platform, without what it turns off for the sake of its own attention kernels."""

import os

from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform as AnyPlatform


def load_under_any_mask(self, pointers, mask, *args, load=InterpreterBuilder.create_masked_load):
    """Triton's interpreter makes integers of the masks in vLLM's context-parallel slot mapping, and refuses them."""
    return load(self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *args)


def store_under_any_mask(self, pointers, values, mask, *args, store=InterpreterBuilder.create_masked_store):
    """The same goes for the kernel that saves the states of linear attention."""
    return store(self, pointers, values, TensorHandle(mask.data.astype(bool), mask.dtype), *args)


InterpreterBuilder.create_masked_load = load_under_any_mask
InterpreterBuilder.create_masked_store = store_under_any_mask


class Platform(CpuPlatform):
    update_block_size_for_backend = classmethod(AnyPlatform.update_block_size_for_backend.__func__)

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"{backend.get_name()} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = config.compilation_config.compile_sizes = []
        config.compilation_config.ir_enable_torch_wrap = False
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # importing vLLM again takes longer than a whole run
