"""Deals a launch's programs out to units of work, such as rows, in proportion to sizes that only the device knows.

Every program reads the sizes of its section's units and works out the same deal, so none waits for another.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

SECTION = tl.constexpr(256)
_FIELD_BITS = tl.constexpr(10)
MOST_UNITS = MOST_PARTS = tl.constexpr(1 << _FIELD_BITS.value)
_ROUNDING = tl.constexpr(1 + 2**-18)  # keeps a whole quotient whole, and is too small to add a program to a budget


class Deal(NamedTuple):
    """Each section of units gets `budget` programs, and one more for each unit. With no budget the deal is even."""

    units: Any
    budget: Any
    programs_each: Any  # for a section; in an even deal, for a unit


class Split(NamedTuple):
    """Part `part` of a unit's `parts`. The unit is -1 for a program with nothing to do.

    `slot` is distinct among the parts of units that have several, and less than `count_slots`.
    """

    unit: Any
    part: Any
    parts: Any
    slot: Any


def even_deal(units: int, splits: int) -> Deal:
    return Deal(units, 0, splits)


def balanced_deal(units: int, budget: int) -> Deal:
    return Deal(units, budget, budget + min(units, SECTION.value))


def count_programs(deal: Deal) -> int:
    return deal.programs_each * (triton.cdiv(deal.units, SECTION.value) if deal.budget else deal.units)


def count_slots(deal: Deal) -> int:
    if deal.budget:
        return deal.budget * triton.cdiv(deal.units, SECTION.value)
    return count_programs(deal) if deal.programs_each > 1 else 0


@triton.jit
def apportion(sizes: tl.tensor, most: tl.tensor, budget: tl.tensor) -> tl.tensor:
    """Each unit's fair number of programs, rounded down, and then brought between 1 and `most`."""
    sizes = sizes.to(tl.float32)
    fair = (sizes * (budget.to(tl.float32) * _ROUNDING / tl.maximum(tl.sum(sizes), 1.0))).to(tl.int32)
    return tl.maximum(tl.minimum(fair, tl.minimum(most, MOST_PARTS)), 1)


@triton.jit
def find_owner(counts: tl.tensor, program: tl.tensor) -> tl.tuple:
    """When units take `counts` programs in turn: a program's unit (-1 for none), its index there, and the count."""
    index = program - (tl.cumsum(counts, 0) - counts)
    packed = (((tl.arange(0, counts.shape[0]) << _FIELD_BITS) + index) << _FIELD_BITS) + (counts - 1)
    packed = tl.max(tl.where((index >= 0) & (index < counts), packed, -1))
    return packed >> 2 * _FIELD_BITS, (packed >> _FIELD_BITS) & (MOST_PARTS - 1), (packed & (MOST_PARTS - 1)) + 1


@triton.jit
def find_split(deal: Deal, program: tl.tensor, source: tl.tuple, MEASURE: tl.constexpr) -> Split:
    """`MEASURE(source, units)` gives their sizes, and the most parts that each is worth."""
    if deal.budget == 0:
        unit, index, count, slot = (
            program // deal.programs_each,
            program % deal.programs_each,
            deal.programs_each,
            program,
        )
    else:
        section, places = program // deal.programs_each, tl.arange(0, SECTION)
        units = section * SECTION + places
        sizes, most = MEASURE(source, tl.minimum(units, deal.units - 1))
        live = units < deal.units
        counts = tl.where(live, apportion(tl.where(live, sizes, 0), most, deal.budget), 0)
        place, index, count = find_owner(counts, program % deal.programs_each)
        unit = tl.where(place >= 0, section * SECTION + place, -1)
        slot = section * deal.budget + tl.sum(tl.where((places < place) & (counts > 1), counts, 0)) + index
    return Split(unit, index, count, slot)
