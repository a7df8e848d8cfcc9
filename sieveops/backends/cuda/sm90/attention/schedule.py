"""Chooses the launches for a shape, by the kernels' modelled times."""

from functools import lru_cache

from sieveops.backends.cuda.sm90.attention import few_heads, many_heads
from sieveops.backends.cuda.sm90.attention.plan import Plan, Shape

Schedule = tuple[tuple[range, Plan], ...]  # each launch's rows and plan


@lru_cache(maxsize=4096)
def schedule(shape: Shape, batch_invariant: bool) -> Schedule:
    if batch_invariant:
        return ((range(shape.rows), (few_heads if shape.heads <= 32 else many_heads).invariant_plan(shape)),)
    whole = _fastest(shape, range(shape.rows))
    options: list[Schedule] = [(whole,)]
    # The rows that would leave most SMs idle in the last wave may go faster in a launch of their own, split over keys.
    sms = shape.partition.sms
    most_left = sms // (3 if shape.heads <= 16 else 2)  # with few heads, a thinner wave already keeps memory busy
    for head_groups in sorted({plan.head_groups for plan in _plans(shape)}):
        in_full_waves = shape.rows * head_groups // sms * sms // head_groups
        if in_full_waves and 0 < (shape.rows - in_full_waves) * head_groups <= most_left:
            options.append((_fastest(shape, range(in_full_waves)), _fastest(shape, range(in_full_waves, shape.rows))))
    return min(options, key=lambda option: sum(plan.microseconds for _, plan in option))


def _fastest(shape: Shape, rows: range) -> tuple[range, Plan]:
    return rows, min(_plans(shape._replace(rows=len(rows))), key=lambda plan: plan.microseconds)


def _plans(shape: Shape) -> list[Plan]:
    designs = (few_heads,) if shape.heads <= 16 else (few_heads, many_heads)
    return [plan for design in designs for plan in design.plans(shape)]
