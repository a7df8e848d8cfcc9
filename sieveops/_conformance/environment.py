"""The machine that a run is on."""

import os
import platform
from importlib import util
from typing import Any

import torch

from sieveops._conformance.case import QUICK, SMALL, Size
from sieveops._conformance.runner import Runner
from sieveops._dispatch.hardware import probe
from sieveops._dispatch.overrides import parse
from sieveops._packages import installed_builds
from sieveops._version import __version__
from sieveops.dispatch import backends

_PACKAGES = ("triton", "cuda-bindings", "torch-npu", "deep-gemm", "flash-mla")


def backend_names(values: list[str], source: str) -> list[str]:
    """The backends that these names, families and lists stand for, each to be run on its own; by default, all."""
    groups = [group for value in values for group in parse(value, source)]
    return list(dict.fromkeys(name for group in groups for name in group)) or [*backends()]


def default_device() -> str:
    """Counting GPUs leaves CUDA untouched, so workers can still be forked."""
    if is_interpreted():
        return "cpu"
    return "cuda" if torch.cuda.device_count() else "npu" if util.find_spec("torch_npu") else "cpu"


def default_size() -> Size:
    return SMALL if is_interpreted() else QUICK


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


def describe_environment(runner: Runner) -> dict[str, Any]:
    """Raises `ValueError` if the runner's device cannot be used."""
    try:
        device = runner.load_device()
        torch.ones(1).to(device).cpu()
    except Exception as error:
        raise ValueError(f"cannot use the device {runner.device!r}: {str(error).splitlines()[0]}") from error
    is_gpu = device.type == "cuda"
    versions = {"sieveops": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version for package in _PACKAGES for name, version in installed_builds(package).items()}
    hardware = {
        "device": str(device),
        "chip": probe(device).name,
        "name": getattr(torch.get_device_module(device), "get_device_name", lambda _: platform.machine())(device),
        "gpus": torch.cuda.device_count() if is_gpu else 0,
        "triton_interpreter": is_interpreted(),
    }
    return {"hardware": hardware, "versions": versions}
