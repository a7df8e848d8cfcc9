"""Fills the kernel caches, ours and the peers', from several processes before a run times anything."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial

import torch
from tqdm import tqdm

from sieveops.bench.case import Case
from sieveops.bench.contender import ours
from sieveops.bench.inputs import Pools, make_inputs
from sieveops.bench.trial import rivals_of

_BYTES_A_JOB = 5 << 30


def compile_ahead(cases: Sequence[Case], backends: Sequence[str], device: torch.device, jobs: int) -> None:
    """A failure is left for the run itself to meet and report."""
    if device.type == "cuda":
        jobs = min(jobs, max(torch.cuda.mem_get_info(device)[0] // _BYTES_A_JOB, 1))
    # Triton takes longest, so it starts first.
    cases = sorted(cases, key=lambda case: (case.backend is None, not case.is_prefill))
    # A process that has touched CUDA cannot fork one that uses it.
    pool = ProcessPoolExecutor(min(jobs, len(cases)), multiprocessing.get_context("spawn"))
    try:
        with suppress(BrokenExecutor):
            compiled = pool.map(partial(_call_once, backends=backends, device=device), cases)
            list(tqdm(compiled, "compiling", len(cases), leave=False, unit="row", disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def _call_once(case: Case, backends: Sequence[str], device: torch.device) -> None:
    entries = {backend: (ours(case.forced_backend(backend)), case) for backend in backends}
    for backend in backends:
        entries |= rivals_of(case, backend, device)
    inputs_of = cache(partial(make_inputs, pools=_pools_on(device)))
    for contender, form in entries.values():
        with suppress(Exception), torch.no_grad():
            contender.bind(inputs_of(form)[0])()
    inputs_of.cache_clear()
    if device.type == "cuda" and case.is_prefill:
        torch.cuda.empty_cache()


@cache
def _pools_on(device: torch.device) -> Pools:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Pools(device, compiling_only=True)
