"""Shows the hardware, the versions and each backend's state."""

import argparse
import os
import platform

import torch

from sieveops._cli.arguments import add_device, device_name, find_device
from sieveops._cli.support_table import aligned, support_table
from sieveops._dispatch.hardware import probe
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape
from sieveops._packages import installed_builds
from sieveops._preferred import preferred_formats
from sieveops._version import __version__
from sieveops.backends.cuda import disk_cache
from sieveops.dispatch import Backend, Explanation, backends

_SOURCES = {
    "triton": "PyTorch's GPU builds bring it, or pip install 'sieveops[triton]'",
    "cuda-bindings": "PyTorch's CUDA builds bring it, or pip install 'sieveops[cuda]'",
    "torch-npu": "on Ascend, pip install 'sieveops[ascend]'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    hardware, preferred = probe(device), preferred_formats(device)
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("SIEVEOPS_")]
    facts = {
        "sieveops": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{name: _versions(name) or f"not installed ({source})" for name, source in _SOURCES.items()},
        "device": f"{device_name(device)}, chip {hardware.name}",
        "formats": f"kv {preferred.kv}, index {preferred.index}, query {preferred.query_dtype}",
        "kernel cache": disk_cache.folder(),
        "variables": " ".join(variables) or "none set",
    }
    for name, value in facts.items():
        print(f"{name:14} {value}")

    explanations = [explain_sample(op, hardware, Shape()) for op in OPS]
    print("\nBackends, on a DeepSeek V3.2 decode step:")
    for name, backend in backends().items():
        print(f"  {name:12} {_state(backend, explanations)}\n  {'':12} verified: {backend.verification}")
    print("\nChosen:")
    for explanation in explanations:
        print(f"  {explanation.combination.op:17} {explanation.backend or 'no backend'}")
    print("\nEvery chip, on the same step:")
    for line in aligned(support_table()):
        print(f"  {line}")
    return 0


def _versions(package: str) -> str:
    """Several builds of one package have overwritten each other's files."""
    found = installed_builds(package)
    listed = " and ".join(version if name == package else f"{version} from {name}" for name, version in found.items())
    return listed + (": they overwrite each other, so uninstall all and install one" if len(found) > 1 else "")


def _state(backend: Backend, explanations: list[Explanation]) -> str:
    answers = {
        explanation.combination.op: candidate
        for explanation in explanations
        for candidate in explanation.candidates
        if candidate.name == backend.name
    }
    able = [op for op, answer in answers.items() if answer.supported]
    if able:
        return "available for " + ("every op" if len(able) == len(OPS) else ", ".join(able))
    reasons = (reason for op, answer in answers.items() if backend.implements(op) for reason in answer.reasons)
    return f"unavailable: {next(reasons, 'implements no op')}"
