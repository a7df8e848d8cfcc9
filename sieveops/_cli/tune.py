"""Times Triton's candidate tiles on this card, and keeps the fastest of those that are right."""

import argparse
import contextlib
import os
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from sieveops._cli.arguments import device_name, find_device
from sieveops._cli.deployment import add_deployment, find_deployment
from sieveops._cli.workloads import Workload, workloads
from sieveops._dispatch.hardware import probe
from sieveops._files import check_writable
from sieveops._ops.explain import bind
from sieveops.backends.triton import TritonBackend, implementation, is_interpreting
from sieveops.backends.triton.lib.chips import CHIPS, Chip, chip_for
from sieveops.bench.clock import GraphClock
from sieveops.conformance import compare
from sieveops.dispatch import Combination

if TYPE_CHECKING:
    from sieveops.backends.triton.tuning import Tryout

_REPLAYS = 9
_NOISE = 0.02  # a tile must gain more than this to replace the starting one
_MOST_THREADS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)
    parser.add_argument("--start-from", choices=CHIPS, metavar="CHIP", help="whose tiles to beat; default: this chip's")


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    deployment, hardware = find_deployment(args, device), probe(device)
    if hardware.device_type != "cuda" or is_interpreting():
        raise ValueError(f"needs an NVIDIA or AMD GPU, and TRITON_INTERPRET unset; got {device_name(device)}")
    if not (support := TritonBackend().supports_combination(Combination("sparse_attention", hardware))):
        raise ValueError(f"the triton backend {support.reasons[0]}")
    from sieveops.backends.triton.lib.tuned_tiles import load_tiles, save_tiles, tiles_file
    from sieveops.backends.triton.tuning import Tryout

    card = torch.cuda.get_device_properties(device)
    path = tiles_file(card.name)
    with contextlib.suppress(OSError):  # the check names the fault
        path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path)
    tiles, tryout = load_tiles(card.name), Tryout(chip_for(hardware.name), card.multi_processor_count)
    with torch.cuda.device(device):
        for workload in workloads(deployment):
            if winner := tune_kernel(workload, tryout, CHIPS.get(args.start_from, tryout.chip)):
                tiles |= winner
                save_tiles(card.name, tiles)  # now, so that an interruption keeps it
    print(f"{path} holds the tiles of {len(tiles)} kernels" if tiles else f"nothing to tune for {args.model}")
    return 0


def tune_kernel(workload: Workload, tryout: "Tryout", start_chip: Chip) -> dict[str, dict[str, Any]]:
    """The workload's kernel and its best tile; nothing if the kernel takes no tile."""
    trial = _Trial(workload, tryout)
    own, start = trial.tile_of(tryout.chip), trial.tile_of(start_chip)
    if own is None or start is None:
        print(f"{workload.kind} {workload.op.__name__}: the general kernel runs it, which has no tiles to choose from")
        return {}
    (kernel, own_tile), (_, start_tile) = own, start
    tiles = list(dict.fromkeys([own_tile, start_tile, *_candidates(workload, tryout.chip)]))
    trial.compile(tiles)
    times, faults = {}, {}
    for tile in tqdm(tiles, f"timing {kernel}", leave=False, disable=None):
        try:
            times[tile] = trial.measure(tile)
        except Exception as error:  # too large for the card, refused by its compiler, or wrong
            faults[tile] = error
    if own_tile in faults and (not times or workload.kind != "attention"):
        raise ValueError(f"{kernel} fails on this card; run `sieveops conformance`: {faults[own_tile]}")
    best = min(times, key=times.__getitem__)
    if start_tile in times and times[start_tile] * (1 - _NOISE) <= times[best]:
        best = start_tile
    earlier = {f"{tryout.chip.name}'s tile": own_tile, f"{start_chip.name}'s tile": start_tile}
    beside = [f"{name} {times[tile]:.1f}" if tile in times else f"{name} fails" for name, tile in earlier.items()]
    wrong = sum(isinstance(error, compare.Mismatch) for error in faults.values())
    tried = f"{len(times)} tiles timed, {len(faults) - wrong} cannot run, {wrong} give other results"
    print(f"{kernel}: {times[best]:.1f} us ({', '.join(beside)}; {tried})", flush=True)
    return {kernel: best._asdict()}


def _candidates(workload: Workload, chip: Chip) -> Iterable[Any]:
    from sieveops.backends.triton import tuning

    if workload.kind == "attention":
        return tuning.attention_tiles(chip, workload.calls[0]["q"].shape[1])
    return tuning.decode_tiles(chip) if workload.kind == "decode" else tuning.prefill_tiles(chip)


class _Trial:
    """A workload's calls, run straight through the backend so that no plan of the process sees a candidate."""

    def __init__(self, workload: Workload, tryout: "Tryout") -> None:
        self._workload, self._tryout = workload, tryout
        self._function = implementation(workload.op.__name__)
        self._records = [_record_of(workload.op, arguments) for arguments in workload.calls]
        self._checks = [_verifier(workload.op, arguments) for arguments in workload.calls]
        self._first_logits: dict[int, torch.Tensor] = {}

    def _launches(self, tile: Any) -> list[Any]:
        self._tryout.candidate, self._tryout.held, self._tryout.asked = tile, [], None
        self._function(self._records[0], self._tryout)
        launches, self._tryout.held = self._tryout.held, None
        return launches

    def tile_of(self, chip: Chip) -> tuple[str, Any] | None:
        """The kernel's name, and the tile that a chip has for it."""
        own = self._tryout.chip
        self._tryout.chip = own._replace(logits=chip.logits, attention=chip.attention)
        self._launches(None)
        self._tryout.chip = own
        return self._tryout.asked

    def compile(self, tiles: list[Any]) -> None:
        """Fills Triton's cache from several threads. A failure shows again when its tile is measured."""
        launches = {launch.variant(): launch for tile in tiles for launch in self._launches(tile)}
        device = self._records[0].device

        def attempt(launch: Any) -> None:
            with contextlib.suppress(Exception), torch.cuda.device(device.index if device.type == "cuda" else -1):
                launch.compile()

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            list(tqdm(pool.map(attempt, launches.values()), "compiling", len(launches), leave=False, disable=None))

    def measure(self, tile: Any) -> float:
        """The geometric mean of the calls' microseconds. The chip's own tile must be measured first."""
        self._tryout.candidate, seconds = tile, []
        for number, (record, check) in enumerate(zip(self._records, self._checks, strict=True)):
            call = partial(self._function, record, self._tryout)
            record.out.fill_(torch.nan)
            call()
            check(record.out)
            if self._workload.kind != "attention":
                # A logit's bits may not depend on the batch, and so neither on which kernel, with which tile, made it.
                compare.same_bits(record.out, self._first_logits.setdefault(number, record.out.clone()))
            seconds.append(statistics.median(GraphClock([call], record.device).replay(_REPLAYS)))
        return statistics.geometric_mean(seconds) * 1e6


def _record_of(op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    contract, record = bind(op, (), arguments)
    contract.check(record)
    contract.allocate(record)
    contract.normalize(record)
    return record


def _verifier(op: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[Any], float]:
    count = len(arguments["q"])
    return compare.verifier(op, rows=sorted({0, count // 3, count // 2, count - 1}), **arguments)
