"""The `triton` backend: every op and format on every GPU. Triton is imported when the first op runs."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from os import environ
from typing import Any

from sieveops._dispatch.prepared import Prepared
from sieveops.backends.priorities import Priority
from sieveops.backends.table import Serves, TableBackend
from sieveops.backends.triton.lib.chips import OLDEST_CAPABILITY
from sieveops.backends.triton.lib.shapes import slow_path_notes
from sieveops.dispatch import Backend, Combination, Hardware, Support

_OLDEST_TRITON = (3, 6)
_STEPS = ("norm", "rotary", "hadamard")
_WIDEST_TRANSFORMED = 16384  # one program holds such a row whole
# Each op's module, and then its features.
_OPS = {
    "store": ("small.storage", "rope", *_STEPS),
    "gather": ("small.storage",),
    "quantize_query": ("small.quantize_query", "rotary", "hadamard", "fp4"),
    "transform": ("small.transform", *_STEPS),
    "indexer_logits": ("logits.run", "out_dtype"),
    "topk": ("topk.run", "lengths", "column_starts", "return_scores"),
    "indexer_topk": ("indexer_topk", "return_scores"),
    "sparse_attention": (
        "attention.run",
        "q_rope",
        "counts",
        "sink",
        "no_indices",
        "extra_cache",
        "value_dim",
        "batch_invariant",
        "return_lse",
        "return_max",
    ),
    "merge_partials": ("small.merge_partials", "sink"),
    "merge_topk": ("small.merge_topk",),
    "attention_target": ("training.forward",),
    "indexer_scores": ("training.forward",),
    "indexer_scores_backward": ("training.backward", "deterministic"),
    "sparse_attention_backward": ("training.backward", "counts", "sink", "grad_lse", "deterministic"),
    "to_slots": ("small.indices",),
    "window_indices": ("small.indices",),
    "expand_blocks": ("small.pools", "tail"),
    "pool": ("small.pools", "bias"),
    "force_ends": ("small.picks",),
    "block_logits": ("logits.blocks",),
    "mark_logits": ("small.picks",),
    "resolve_picks": ("small.picks",),
    "localize": ("small.indices",),
    "shard_lengths": ("small.steps",),
    "shard_candidates": ("small.steps",),
    "shift_logits": ("small.steps",),
}


def implementation(op: str) -> Callable[[Any, Any], None]:
    """The function that runs an op, given its call and a `Device`."""
    return getattr(import_module(f"{__name__}.{_OPS[op][0]}"), op)


def prepared(find_function: Callable[[], Callable[[Any, Any], None]]) -> Prepared[Any]:
    """An op's method, which imports Triton and finds the op's function when it is first called."""
    return Prepared(
        lambda call: import_module(f"{__name__}.lib.replay").prepare(find_function(), call),
        lambda like: import_module(f"{__name__}.small.narrow").prepare_narrow(like),
    )


def triton_problem(hardware: Hardware) -> str | None:
    """Why Triton cannot run kernels on this GPU, if so. It imports Triton."""
    if hardware.assumed:
        return None
    if problem := _package_problem():
        return problem
    if is_interpreting():
        return None
    return import_module(f"{__name__}.lib.toolchain").toolchain_problem(hardware.capability)


def _package_problem() -> str | None:
    if "triton" not in sys.modules and find_spec("triton") is None:
        return "needs the triton package: PyTorch's GPU builds bring it, or pip install 'sieveops[triton]'"
    version = import_module("triton").__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TRITON:
        return f"needs Triton {'.'.join(map(str, _OLDEST_TRITON))} or later, got {version}"
    return None


def is_interpreting() -> bool:
    return environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _interpreter_problem() -> str | None:
    if not is_interpreting():
        return "runs on a CPU only under TRITON_INTERPRET=1"
    if problem := _package_problem():
        return problem
    if find_spec("numpy") is None:
        return "Triton's interpreter needs the numpy package, which is not installed"
    if import_module(f"{__name__}.lib.internals").was_imported_compiling():
        return "TRITON_INTERPRET=1 must be set before Triton is imported"
    return None


class TritonBackend(TableBackend):
    name = "triton"
    elements = Backend.elements | {"e2m1"}
    invariant_logits = True
    verification = "run on an H100, with every chip's tile sizes; compiled for the other chips"

    def __init__(self) -> None:
        super().__init__(
            {op: Serves(prepared(partial(implementation, op)), *features) for op, (_, *features) in _OPS.items()}
        )

    def supports_combination(self, combination: Combination) -> Support:
        hardware = combination.hardware
        transforms = combination.op == "transform" or combination.features & {*_STEPS, "fp4"}
        if transforms and combination.dim > _WIDEST_TRANSFORMED:
            return Support.no(f"transforms rows of at most {_WIDEST_TRANSFORMED} channels, got {combination.dim}")
        if hardware.device_type == "cpu":
            problem = _interpreter_problem()
            return Support.no(problem) if problem else Support.yes(Priority.IF_FORCED, ("interpreted, so slow",))
        if hardware.device_type != "cuda":
            return Support.no(f"needs an NVIDIA or AMD GPU, got {hardware.name}")
        if 0 < hardware.capability < OLDEST_CAPABILITY:
            return Support.no(f"needs sm{OLDEST_CAPABILITY} or later, got {hardware.name}")
        problem = triton_problem(hardware)
        return Support.no(problem) if problem else Support.yes(Priority.TRITON, slow_path_notes(combination))


BACKENDS: list[Backend] = [TritonBackend()]
