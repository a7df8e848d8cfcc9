"""Chooses the attention kernel for a shape, and how many blocks share a row's keys."""

from functools import cache, lru_cache
from typing import NamedTuple

from sieveops.backends.cuda._launch import Kernel, load, multiprocessors
from sieveops.backends.cuda.sm90.attention._kernels import Design, Keys, few_heads, many_heads

_MOST_SPLITS = 16  # the largest cluster


class Plan(NamedTuple):
    kernel: Kernel
    design: Design
    head_groups: int
    splits: int


@lru_cache(maxsize=4096)
def plan(keys: Keys, rows: int, heads: int, columns: int, batch_invariant: bool, device: int) -> Plan:
    if batch_invariant:
        return _plan(*((few_heads(keys), heads, 4) if heads <= 32 else (many_heads(keys), heads, 2)), device)
    designs = [few_heads(keys)] if heads <= 16 else [few_heads(keys), many_heads(keys)]
    choices = [(design, splits) for design in designs for splits in range(1, _MOST_SPLITS + 1)]
    design, splits = min(choices, key=lambda choice: _microseconds(*choice, rows, heads, columns, device))
    return _plan(design, heads, splits, device)


def _plan(design: Design, heads: int, splits: int, device: int) -> Plan:
    return Plan(load(design.spec, device), design, -(-heads // design.heads), splits)


def _microseconds(design: Design, splits: int, rows: int, heads: int, columns: int, device: int) -> float:
    resident = _resident_clusters(design, splits, device)
    if not resident:
        return float("inf")
    clusters = rows * -(-heads // design.heads)
    keys = -(-columns // (design.tile * splits)) * design.tile
    sharing = 2 if design.heads == 16 and clusters * splits > multiprocessors(device) else 1
    per_key, fixed = (0.02 * sharing**0.7, 4.0) if design.heads == 16 else (0.028, 8.0)
    return -(-clusters // resident) * (fixed + 0.05 * splits + keys * per_key)


@cache
def _resident_clusters(design: Design, splits: int, device: int) -> int:
    return load(design.spec, device).resident_clusters(design.threads, design.shared_bytes, splits)
