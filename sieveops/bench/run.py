"""Turns a case into one record for each backend."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from sieveops._packages import installed_builds
from sieveops._version import __version__
from sieveops.bench.case import Case
from sieveops.bench.contender import chosen_backends, ours
from sieveops.bench.inputs import Pools
from sieveops.bench.libraries import describe_libraries
from sieveops.bench.limit import limit_of
from sieveops.bench.record import Record
from sieveops.bench.trial import Trial, describe_error

_WORKSPACE_BYTES = 256 << 20
_REFERENCE_CARD = "H100 80GB HBM3"


def describe_machine(device: torch.device) -> dict[str, Any]:
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else device.type,
        "sieveops": __version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "triton": next(iter(installed_builds("triton").values()), None),
        "peers": describe_libraries() if is_gpu else {},
    }


def run_case(case: Case, backends: Sequence[str], pools: Pools) -> list[Record]:
    start = time.monotonic()
    try:
        records = _measure(case, backends, pools)
    except Exception as error:  # such as too little memory for the inputs
        records = [Record(case.name, backend, error=describe_error(error)) for backend in backends]
    for record in records:
        record.seconds = round((time.monotonic() - start) / len(records), 3)
    return records


def _measure(case: Case, backends: Sequence[str], pools: Pools) -> list[Record]:
    on_gpu = pools.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # returns the memory of the previous case's graphs
    torch.manual_seed(0)
    trial, rivals = Trial(case, pools), {}
    for backend in backends:
        trial.add(backend, ours(case.forced_backend(backend)))
        rivals[backend] = trial.add_rivals(backend)
    trial.run()
    limit = limit_of(case) if on_gpu and _REFERENCE_CARD in torch.cuda.get_device_name(pools.device) else None
    return [_record(trial, backend, rivals[backend], limit) for backend in backends]


def _record(trial: Trial, backend: str, rivals: list[str], limit: float | None) -> Record:
    case, timing = trial.case, trial.timings[backend]
    ran_on = chosen_backends(trial.inputs[0], case.forced_backend(backend))
    record = Record(case.name, backend, ran_on, timing.microseconds, timing.scratch_bytes, timing.error, limit=limit)
    if case.op == "indexer_topk" and not record.error and (timing.scratch_bytes or 0) > _WORKSPACE_BYTES:
        record.error = f"held {timing.scratch_bytes} bytes of scratch, over the workspace of {_WORKSPACE_BYTES}"
    if peer := trial.fastest(rivals):
        theirs = {name: trial.timings[name] for name in rivals}
        record.peer, record.peer_microseconds = peer, theirs[peer].microseconds
        record.peer_times = {name: each.microseconds for name, each in theirs.items() if each.microseconds}
        record.peer_error = "; ".join(f"{name}: {each.error}" for name, each in theirs.items() if each.error) or None
        if case.baseline:  # it is ours too
            record.error = record.error or record.peer_error
    return record
