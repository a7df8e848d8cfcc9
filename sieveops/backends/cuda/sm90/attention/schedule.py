"""Chooses the launches for a shape, by the kernels' modelled times."""

from functools import lru_cache

from sieveops.backends.cuda.sm90.attention import balanced, few_heads, many_heads, slices
from sieveops.backends.cuda.sm90.attention.plan import Plan, Shape

# Balancing costs 4 to 10 us, which is worth it where one block could be left with this many columns.
_COLUMNS_TO_BALANCE = 4096
_WIDE_SPLIT = 8  # a few rows, each over so many blocks, are near enough to balance

Schedule = tuple[tuple[range, Plan], ...]  # each launch's rows and plan


@lru_cache(maxsize=4096)
def schedule(shape: Shape, batch_invariant: bool) -> Schedule:
    if shape.keys.is_sliced:
        return ((range(shape.rows), slices.invariant_plan(shape) if batch_invariant else _sliced_plan(shape)),)
    if batch_invariant:
        return ((range(shape.rows), (few_heads if shape.heads <= 32 else many_heads).invariant_plan(shape)),)
    whole = _fastest(shape, range(shape.rows))
    if _needs_balance(shape, whole[1]) and (steps := balanced.plans(shape)):
        return tuple((range(shape.rows), plan) for plan in steps)
    options: list[Schedule] = [(whole,)]
    # The rows that would leave most SMs idle in the last wave may go faster in a launch of their own, split over keys.
    sms = shape.partition.sms
    most_left = sms // (3 if shape.heads <= 16 else 2)  # with few heads, a thinner wave already keeps memory busy
    for head_groups in sorted({plan.head_groups for plan in _plans(shape)}):
        in_full_waves = shape.rows * head_groups // sms * sms // head_groups
        if in_full_waves and 0 < (shape.rows - in_full_waves) * head_groups <= most_left:
            options.append((_fastest(shape, range(in_full_waves)), _fastest(shape, range(in_full_waves, shape.rows))))
    return min(options, key=lambda option: sum(plan.microseconds for _, plan in option))


def _needs_balance(shape: Shape, plan: Plan) -> bool:
    is_spread = plan.splits >= _WIDE_SPLIT and plan.blocks <= shape.partition.sms
    return _may_overload_a_block(shape, plan) and not is_spread


def _may_overload_a_block(shape: Shape, plan: Plan) -> bool:
    return shape.may_be_skewed and shape.columns >= _COLUMNS_TO_BALANCE * plan.splits


def _sliced_plan(shape: Shape) -> Plan:
    """That kernel has no balanced launch, so rows that may be skewed are split widely instead."""
    return min(
        slices.plans(shape),
        key=lambda plan: (_may_overload_a_block(shape, plan) and plan.splits < _WIDE_SPLIT, plan.microseconds),
    )


def _fastest(shape: Shape, rows: range) -> tuple[range, Plan]:
    return rows, min(_plans(shape._replace(rows=len(rows))), key=lambda plan: plan.microseconds)


def _plans(shape: Shape) -> list[Plan]:
    designs = (few_heads,) if shape.heads <= 16 else (few_heads, many_heads)
    return [plan for design in designs for plan in design.plans(shape)]
