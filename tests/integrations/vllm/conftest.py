"""Sets up the environment in which vLLM runs: offline, on loopback, and on the GPU if there is one."""

import functools
import os
import sys
from pathlib import Path

import pytest

from tests.integrations.vllm.checkpoints import Checkpoint
from tests.integrations.vllm.pooled_checkpoints import CHECKPOINTS
from tests.integrations.vllm.published_checkpoints import PUBLISHED
from tests.integrations.vllm.settings import ON_GPU

pytest.register_assert_rewrite("tests.integrations.vllm.generation")

ENVIRONMENT = {
    "SIEVEOPS_VLLM": "1",
    # Without these, vLLM opens sockets to other hosts.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "TORCHDYNAMO_DISABLE": "1",  # vLLM compiles a few small functions even when it is not asked to
}
# vLLM's own Triton kernels are interpreted, which it allows only where no GPU is visible.
ON_A_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ENTRY_POINTS = """
[vllm.platform_plugins]
stand_ins = tests.integrations.vllm.stand_ins:install
[vllm.general_plugins]
model_stand_ins = tests.integrations.vllm.model_stand_ins:install
"""


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    record = site / "stand_ins-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    paths = [str(site), str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ENVIRONMENT | variables | ({} if ON_GPU else ON_A_CPU)).items():
            patch.setenv(name, value)
        patch.setattr(sys, "path", [*sys.path, str(site)])
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type, as_published=False):
        folder = tmp_path_factory.mktemp(model_type)
        if as_published:
            return PUBLISHED[model_type](folder)
        return CHECKPOINTS[model_type](folder) if model_type in CHECKPOINTS else Checkpoint(model_type, folder)

    return make
