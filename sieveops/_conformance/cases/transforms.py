"""`transform`, and the norm, rotation and Hadamard transform inside `store` and `quantize_query`."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

import sieveops as so
from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FLOATS, FP16, FP32
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import HOLDINGS, garbage, random_rows
from sieveops._conformance.trial import Call, Trial, same_results
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS

transform, store, quantize = GROUPS = Cases("transform"), Cases("store", "fused"), Cases("quantize_query", "fused")
_TABLE_ROWS = 50


class Steps(NamedTuple):
    """`norm` holds the words that apply of "rms", "center", "weight" and "bias". `normed` is 0 for the whole row."""

    norm: str = ""
    normed: int = 0
    turned: int = 0
    offset: int | None = None
    interleaved: bool = True
    inverse: bool = False
    hadamard: bool = False
    eps: float = 1e-6
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype] = (BF16, BF16, FP32)  # of the weight, the bias and the table

    def arguments(self, t: Trial, rows: int, width: int) -> dict[str, Any]:
        norm = rotary = None
        if self.norm:
            weight, bias = (
                (t.normal(self.normed or width) / 2 + mean).to(dtype) if name in self.norm else None
                for name, mean, dtype in zip(("weight", "bias"), (1, 0), self.dtypes, strict=False)
            )
            norm = so.Norm(weight, bias, eps=self.eps, center="center" in self.norm)
        if self.turned:
            angles = t.uniform(_TABLE_ROWS, self.turned // 2) * math.tau
            table = (torch.cat([angles.cos(), angles.sin()], 1) * 1.2).to(self.dtypes[2])  # YaRN scales it
            positions = garbage(t, t.integers(0, _TABLE_ROWS, rows), 0.2, _TABLE_ROWS)
            rotary = so.Rotary(table, positions, offset=self.offset, interleaved=self.interleaved, inverse=self.inverse)
        return {"norm": norm, "rotary": rotary, "hadamard": self.hadamard}


_RMS, _LAYER = "rms weight", "center weight bias"
_LATENT_ROW = Steps(_RMS, 512, 64)
_V32_INDEX = Steps(_LAYER, turned=64, offset=0, interleaved=False, hadamard=True, dtypes=(FP32, FP32, FP32))
_V4_ROW = Steps(_RMS, turned=64)
_EVERY_STEP = Steps(_LAYER, 48, 32, 16, hadamard=True)
# A model's index queries take the rotation and the Hadamard transform of its keys.
_INDEX_KEYS = {
    "deepseek_v32": _V32_INDEX,
    "deepseek_v32_no_hadamard": _V32_INDEX._replace(hadamard=False, dtypes=(FP32, FP32, BF16)),
    "glm5": Steps(_LAYER, turned=64, offset=0, dtypes=(BF16, BF16, BF16)),
    "hy4": Steps(_LAYER, turned=64),
    "glm5next": Steps(hadamard=True),
    "deepseek_v4": _V4_ROW._replace(hadamard=True),
}
# With their row's width. Each is off the paths that the models take.
_EDGES = {
    "odd_offset": (100, Steps(_RMS, 37, 10, 31)),
    "odd_halves": (100, Steps(_LAYER, 99, 22, 3, interleaved=False, inverse=True, dtypes=(FP16, FP32, FP16))),
    "halves_far_apart": (576, Steps("center", turned=512, offset=32, interleaved=False)),
    "bias_alone": (24, Steps("rms bias", turned=2)),
    "one_channel": (1, Steps("rms", hadamard=True)),
    "narrow_hadamard": (4, Steps(turned=4, hadamard=True)),
    "wide_hadamard": (1024, Steps(_LAYER, 1000, 64, interleaved=False, hadamard=True)),
}


def _transform(t: Trial, shape: tuple[int, ...], steps: Steps, dtype: torch.dtype = BF16) -> Call:
    count, width = math.prod(shape[:-1]), shape[-1]
    x = (random_rows(t, count, width) + t.normal(count, 1) / 2) * (t.uniform(count, 1) * 14 - 11).exp2()
    return Call(so.transform, x=x.view(shape).to(dtype), **steps.arguments(t, shape[0], width))


def _store(t: Trial, steps: Steps, **params: Any) -> Call:
    call = build.store(t, **params)
    return call.but(**steps.arguments(t, len(call["slots"]), params.get("width") or call["cache"].dim))


def _query(t: Trial, steps: Steps, fp4: bool = False, **params: Any) -> Call:
    call = build.quantize_query(t, **params)
    arguments = steps.arguments(t, len(call["q"]), call["q"].shape[2])
    return call.but(rotary=arguments["rotary"], hadamard=steps.hadamard, fp4=fp4)


def _in_place(t: Trial, shape: tuple[int, ...], steps: Steps, style: str = "plain") -> None:
    call = _transform(t, shape, steps)
    want = t.check(call, style=style)
    for _ in range(2):  # a repeat takes a shorter path
        placed = t.place(call, style)
        same_results(t.launch(t.admit(placed.but(out=placed["x"]))), want, "in place")


def _hard_norm(t: Trial, steps: Steps) -> Call:
    """Zeros, a constant, a mean far above the spread, and squares far below and far above eps."""
    call = _transform(t, (6, 128), steps, FP32)
    x = t.normal(6, 128) * t.floats([0, 0, 1, 1e-4, 1e-12, 1e15])[:, None]
    return call.but(x=x + t.floats([0, 4, 3000, 0, 0, 0])[:, None])


def _int64_positions(t: Trial, builder: promises.Builder) -> Call:
    call = builder(t)
    positions = garbage(t, call["rotary"].positions.long(), 0.7, _TABLE_ROWS)
    return call.but(rotary=so.Rotary(call["rotary"].table, positions))


@transform.define("nan_stays_in_its_pair", SMALL)
def _nan_stays_in_its_pair(t: Trial) -> Call:
    """Channels outside the norm do not enter its sums, nor those outside the rotation its products."""
    call = _transform(t, (2, 3, 128), Steps(_LAYER, 32, 32, 64, interleaved=False))
    call["x"][0, 1, [40, 70, 100]], call["x"][1, 0, [33, 127]] = math.nan, math.inf
    return call


@store.define("padded_rows", QUICK)
def _padded_rows(t: Trial) -> Call:
    call = _store(t, _V32_INDEX, format="fp8_index", count=3)
    call["values"][1:] = math.nan
    return call.but(slots=t.ints([5, -1, -1]))


@quantize.define("zero_weights", QUICK)
def _zero_weights(t: Trial) -> Call:
    call = _query(t, _V32_INDEX)
    call["weights"][:, ::3], call["q"][0, :4] = 0, 0
    return call


for name, shape, steps in (
    ("query_rope", (3, 16, 64), Steps(turned=64)),
    ("query_latent", (3, 1536), Steps(_RMS)),
    ("deepseek_v4_query", (2, 5, 512), Steps("rms", turned=64)),
    ("deepseek_v4_output", (2, 5, 512), Steps(turned=64, inverse=True)),
    ("deepseek_v41_latent", (3, 512), Steps(_RMS, eps=1e-20)),
    ("glm5next_key", (5, 128), Steps(_LAYER)),
    ("deepseek_v32_key", (5, 128), _V32_INDEX),
):
    transform.add(f"model/{name}", SMALL, _transform, shape=shape, steps=steps)
    transform.add(f"in_place/{name}", QUICK, _in_place, shape=shape, steps=steps)
    for dtype in (FP16, FP32):
        size = SMALL if (name, dtype) == ("deepseek_v32_key", FP32) else FULL
        transform.add(f"model/{name}/{label(dtype)}", size, _transform, shape=shape, steps=steps, dtype=dtype)
    # Enough rows for a thread to take several heads, of which the last few are missing.
    many = (700, 61, shape[2]) if len(shape) == 3 else (4097, shape[1])
    transform.add(f"many_rows/{name}", QUICK, _transform, gpus=1, shape=many, steps=steps)
    transform.add(f"many_rows/in_place/{name}", FULL, _in_place, gpus=1, shape=many, steps=steps)

for name, steps in _INDEX_KEYS.items():
    size = SMALL if name in ("deepseek_v32", "deepseek_v4") else QUICK
    store.add(f"model/{name}_key", size, _store, steps=steps, format="fp8_index")
    quantize.add(f"model/{name}", size, _query, steps=steps, heads=32)
    quantize.add(f"model/{name}/int8", FULL, _query, steps=steps, source=FP32, dtype=torch.int8)
    quantize.add(f"many_rows/{name}", QUICK, _query, gpus=1, steps=steps, rows=600, heads=61)
store.add("model/deepseek_v32_row", SMALL, _store, steps=_LATENT_ROW, rope=64)
store.add("model/deepseek_v4_row", SMALL, _store, steps=_V4_ROW, format="fp8_ds_v4")
store.add("model/deepseek_v41_key", SMALL, _store, steps=_V4_ROW, format="fp4_index")
quantize.add("model/deepseek_v41", SMALL, _query, steps=_V4_ROW, heads=32, fp4=True)
quantize.add("model/deepseek_v41/hadamard", QUICK, _query, steps=_INDEX_KEYS["deepseek_v4"], fp4=True)
quantize.add("many_rows/deepseek_v41", QUICK, _query, gpus=1, steps=_V4_ROW, rows=1100, heads=32, fp4=True)
store.add("model/glm5next_row", QUICK, _store, steps=Steps(_RMS), format="fp8_ds_mla_nope")
store.add("model/kimi_row", QUICK, _store, steps=Steps(_RMS, 512), rope=64)

for name, (width, steps) in _EDGES.items():
    size = SMALL if name.startswith("odd") else QUICK
    transform.add(f"edge/{name}", size, _transform, shape=(3, 2, width), steps=steps, dtype=FP32)
    transform.add(f"edge/{name}/in_place", QUICK, _in_place, shape=(3, 2, width), steps=steps, style="misaligned")
    store.add(f"edge/{name}", QUICK, _store, steps=steps, format="bf16", dim=width, rope=width // 3)
    if steps.turned:
        quantize.add(f"edge/{name}", QUICK, _query, steps=steps, heads=3, dim=width)

for format, spec in FORMATS.items():
    steps = _V32_INDEX if spec.role == "index" else _V4_ROW
    store.add(f"format/{format}", QUICK, _store, steps=steps, format=format, count=33)
    store.add(f"format/{format}/fp32", FULL, _store, steps=steps, format=format, dtype=FP32, page_size=1)
for held in HOLDINGS:
    store.add(f"held/{held}", FULL, _store, steps=_LATENT_ROW, held=held, rope=64)
for dim in FORMATS["fp8_index"].dims[1:]:
    store.add(f"dim/{dim}", QUICK, _store, steps=Steps(_LAYER, turned=16, hadamard=True), format="fp8_index", dim=dim)
store.add("rope_free", SMALL, _store, steps=Steps("center bias", turned=64, hadamard=True), width=512, count=3)
store.add("rows/0", SMALL, _store, steps=_LATENT_ROW, count=0)
store.add("rows/70000", FULL, _store, gpus=1, steps=_LATENT_ROW, count=70000, page_size=64, rope=64)
quantize.add("int8", SMALL, _query, steps=_V32_INDEX, heads=5, dtype=torch.int8)
quantize.add("rows/0", SMALL, _query, steps=_V32_INDEX, rows=0)
transform.add("no_step", SMALL, _transform, shape=(3, 40), steps=Steps())
transform.add("rows/0", SMALL, _transform, shape=(0, 4, 64), steps=_EVERY_STEP)
transform.add("heads/0", QUICK, _transform, shape=(3, 0, 64), steps=_EVERY_STEP)
transform.add("rows/70000", FULL, _transform, gpus=1, shape=(70000, 64), steps=_EVERY_STEP)
transform.add("width/7168", FULL, _transform, shape=(3, 7168), steps=Steps(_RMS))
transform.add("hard_rows/rms", SMALL, _hard_norm, steps=Steps(_RMS, eps=1e-20))
transform.add("hard_rows/layer", SMALL, _hard_norm, steps=Steps(_LAYER))


def _random_steps(t: Trial, width: int, roams: bool) -> Steps:
    unit = 1 if roams else 8
    turned = 2 * unit * t.random.randint(0, min(width, 128) // (2 * unit))
    norm = t.random.choice(("", "rms", _RMS, _LAYER, "center"))
    normed = unit * t.random.randint(0, width // unit) if "weight" in norm else 0
    offset = t.random.choice((None, unit * t.random.randint(0, (width - turned) // unit)))
    hadamard = width.bit_count() == 1 and draw.flip(t)
    dtypes = (t.random.choice(FLOATS), t.random.choice(FLOATS), t.random.choice(FLOATS))
    return Steps(norm, normed, turned, offset, draw.flip(t), draw.flip(t), hadamard, dtypes=dtypes)


def _random_transform(t: Trial, roams: bool) -> Call:
    width = draw.size(t, 3000) if roams else t.random.choice((64, 128, 192, 512, 576))
    shape = (draw.size(t, 40), draw.size(t, 20))[: t.random.randint(1, 2)]
    return _transform(t, (*shape, width), _random_steps(t, width, roams), t.random.choice(FLOATS) if roams else BF16)


def _random_store(t: Trial, roams: bool) -> Call:
    dtype = t.random.choice(FLOATS) if roams else BF16
    call = build.store(t, count=draw.size(t, 100), dtype=dtype, **draw.cache(t, tuple(FORMATS), roams))
    return call.but(**_random_steps(t, call["cache"].dim, roams).arguments(t, *call["values"].shape))


def _random_query(t: Trial, roams: bool) -> Call:
    dim, dtype = draw.size(t, 600) if roams else 128, t.random.choice((E4M3, torch.int8))
    return _query(t, _random_steps(t, dim, roams), rows=draw.size(t, 20), heads=draw.size(t, 70), dim=dim, dtype=dtype)


_TINY_TRANSFORM = partial(_transform, shape=(5, 3, 64), steps=_EVERY_STEP)
_TINY_STORE = partial(_store, steps=_LATENT_ROW._replace(norm=_LAYER), rope=64)
_TINY_QUERY = partial(_query, steps=_V32_INDEX, heads=8)
for cases, tiny, drawn in (
    (transform, _TINY_TRANSFORM, _random_transform),
    (store, _TINY_STORE, _random_store),
    (quantize, _TINY_QUERY, _random_query),
):
    cases.add("int64_positions", SMALL, _int64_positions, builder=tiny)
    draw.add_random_cases(cases, drawn, 12)

promises.add_promises(
    transform,
    tiny=_TINY_TRANSFORM,
    serving={"": partial(_transform, shape=(40, 16, 64), steps=Steps(turned=64))},
    largest=partial(_transform, shape=(promises.MOST_ROWS, 128, 64), steps=Steps(turned=64)),
)
promises.add_promises(
    store,
    tiny=_TINY_STORE,
    serving={
        "": partial(_store, steps=_LATENT_ROW, count=40, page_size=64, rope=64),
        "index": partial(_store, steps=_V32_INDEX, format="fp8_index", count=40, page_size=64),
    },
    largest=partial(_store, steps=_LATENT_ROW, count=promises.MOST_TOKENS, page_size=1),
)
promises.add_promises(
    quantize,
    tiny=_TINY_QUERY,
    serving={"": partial(_query, steps=_V32_INDEX)},
    largest=partial(_query, steps=_V32_INDEX, rows=promises.MOST_ROWS),
)
