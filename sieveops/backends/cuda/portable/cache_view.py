"""The host's side of cache_view.cuh and quantize.cuh."""

from collections.abc import Callable

from sieveops._data.cache import PagedCache
from sieveops._data.elements import Codec, Elements
from sieveops._data.formats import find_format
from sieveops._data.layout import Layout
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_NAME, ELEMENT, constant
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, Struct, Values
from sieveops.backends.cuda.portable.kernel import byte_stride
from sieveops.dispatch import Combination

SCALE_RULE = Struct("ScaleRule", amax_floor=F32, largest=F32, is_power_of_two=I32)
_FIELD_VIEW = Struct("FieldView", base=POINTER, page_stride=I64, token_stride=I64, type=ELEMENT, count=I32)
_FIELDS = ("values", "rope", "scales", "padding")
CACHE_VIEW = Struct(
    "CacheView",
    **dict.fromkeys(_FIELDS, _FIELD_VIEW),
    page_size=I32,
    num_slots=I32,
    group=I32,
    write_group=I32,
    rule=SCALE_RULE,
)


def scale_rule(codec: Codec) -> Values:
    return SCALE_RULE.fill(
        amax_floor=codec.amax_floor, largest=codec.element.largest, is_power_of_two=codec.rule == "pow2"
    )


def prepare_cache_view(cache: PagedCache) -> Callable[[PagedCache], Values]:
    """What gives the view of any cache that differs from this one only in its addresses."""
    layout, present = cache.layout, {}
    for name in _FIELDS:
        if field := getattr(layout, name):
            view = getattr(cache.fields, name)
            strides = {"page_stride": byte_stride(view, 0), "token_stride": byte_stride(view, 1)}
            present[name] = _FIELD_VIEW.partial(**strides, type=CODE_OF_NAME[field.element.name], count=field.count)
    fill = CACHE_VIEW.partial(
        **dict.fromkeys(_FIELDS, _FIELD_VIEW.zeros),
        page_size=cache.page_size,
        num_slots=cache.num_slots,
        group=layout.group,
        write_group=_write_group(layout),
        rule=scale_rule(layout.codec),
    )

    def view_of(cache: PagedCache) -> Values:
        fields = cache.fields
        return fill(**{name: field(base=getattr(fields, name).data_ptr()) for name, field in present.items()})

    return view_of


def layout_defines(layout: Layout) -> dict[str, int | str]:
    """The part of a view that follows from the layout, as macros."""
    defines: dict[str, int | str] = {"GROUP": layout.group, "WRITE_GROUP": _write_group(layout)}
    for name in _FIELDS:
        field = getattr(layout, name)
        defines[f"{name.upper()}_TYPE"] = constant(field.element if field else Elements.FP32)
        defines[f"{name.upper()}_COUNT"] = field.count if field else 0
    return {**defines, "IS_POWER_OF_TWO": int(layout.codec.rule == "pow2")}


def _write_group(layout: Layout) -> int:
    return layout.write_group if layout.codec.computes_scales else 0


def cache_objections(combination: Combination) -> list[str]:
    assert combination.cache is not None
    layout = find_format(combination.cache.format).layout(combination.cache.dim)
    fields = (layout.values, layout.rope, None if layout.scale_rule == "fixed" else layout.scales)
    # Elements under a byte are moved a chunk at a time.
    needed = max((bits if bits >= 8 else bits * CHUNK) // 8 for bits in (each.element.bits for each in fields if each))
    if combination.alignment == 0:
        return ["needs a token's elements to be adjacent"]
    if combination.alignment < needed:
        return [f"needs tokens aligned to {needed} bytes, got {combination.alignment}"]
    return []
