"""Turns a case into one record for each backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sieveops._version import __version__
from sieveops.bench.case import Case
from sieveops.bench.contender import chosen_backends, from_function, run_ours
from sieveops.bench.inputs import Pools
from sieveops.bench.peers import TORCH_TOPK, describe_peers, find_peer, torch_topk
from sieveops.bench.trial import Timing, Trial, describe_error

AUTO = "auto"
_MET = 0.97  # of a target, since runs differ by more than that
_WORKSPACE_BYTES = 256 << 20


@dataclass
class Record:
    """One row of the JSON. Times are microseconds; a failed row has an `error`."""

    name: str
    backend: str
    ran_on: str | None = None
    microseconds: float | None = None
    scratch_bytes: int | None = None
    error: str | None = None
    peer: str | None = None
    peer_microseconds: float | None = None
    peer_error: str | None = None
    limit: float | None = None
    target: float | None = None
    gate: bool = False

    @property
    def speedup(self) -> float | None:
        if self.error or not self.microseconds or not self.peer_microseconds:
            return None
        return self.peer_microseconds / self.microseconds

    @property
    def verdict(self) -> str:
        if self.error:
            return "FAILED"
        if self.speedup is None or self.target is None:
            return ""
        return "met" if self.speedup >= _MET * self.target else "missed"


def describe_machine(device: torch.device) -> dict[str, Any]:
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else device.type,
        "sieveops": __version__,
        "torch": torch.__version__,
        "peers": describe_peers() if is_gpu else {},
    }


def run_case(case: Case, backends: Sequence[str], pools: Pools) -> list[Record]:
    try:
        return _measure(case, backends, pools)
    except Exception as error:  # such as too little memory for the inputs
        return [Record(case.name, backend, error=describe_error(error)) for backend in backends]


def _measure(case: Case, backends: Sequence[str], pools: Pools) -> list[Record]:
    on_gpu = pools.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # returns the memory of the previous case's graphs
    torch.manual_seed(0)
    trial, peer = Trial(case, pools), find_peer(case) if on_gpu else None
    is_reference_card = on_gpu and "H100 80GB HBM3" in torch.cuda.get_device_name(pools.device)
    records = []
    for backend in backends:
        forced = None if backend == AUTO else backend
        trial.add(backend, from_function(partial(run_ours, backend=forced)))
        record = Record(case.name, backend, chosen_backends(trial.inputs[0], forced))
        rival, target = peer, case.target if backend in (AUTO, "cuda", "cuda_sm90") else None
        if backend == "triton":
            target = case.triton_target
        if on_gpu and case.op == "topk" and not case.is_prefill and (backend == "triton" or peer is None):
            rival, target = (TORCH_TOPK, torch_topk()), target if backend == "triton" else None
        if rival:
            record.peer = rival[0]
            if record.peer not in trial.timings:
                trial.add(*rival)
        if is_reference_card:
            record.limit, record.target, record.gate = case.limit, target, case.gate and target is not None
        records.append(record)

    trial.run()
    for record in records:
        ours, theirs = trial.timings[record.backend], trial.timings.get(record.peer or "", Timing())
        record.microseconds, record.scratch_bytes, record.error = ours.microseconds, ours.scratch_bytes, ours.error
        record.peer_microseconds, record.peer_error = theirs.microseconds, theirs.error
        if case.op == "indexer_topk" and not record.error and (ours.scratch_bytes or 0) > _WORKSPACE_BYTES:
            record.error = f"held {ours.scratch_bytes} bytes of scratch, over the workspace of {_WORKSPACE_BYTES}"
    return records
