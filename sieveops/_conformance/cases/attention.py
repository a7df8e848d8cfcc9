"""`sparse_attention` over formats, models, shapes and options."""

from functools import partial
from typing import Any

from sieveops._conformance import builders as build
from sieveops._conformance import draw, promises
from sieveops._conformance.builders import BF16, FP16, FP32
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases, label
from sieveops._conformance.scenes import HOLDINGS, INDEX_FORMATS, KV_FORMATS, can_hold
from sieveops._conformance.shapes import add_batch_cases, uneven
from sieveops._conformance.trial import Call, Trial
from sieveops._data.formats import FORMATS
from sieveops._models import MODELS, Model

cases = Cases("sparse_attention")
GROUPS = (cases,)
params: dict[str, Any]
attention = build.sparse_attention
_FAST_FORMATS = ("fp8_ds_mla", "bf16", "fp8_ds_v4")
_DECODE: dict[str, Any] = {"heads": 64, "k": 512, "lengths": (3000, 300)}

add_batch_cases(cases, attention, k=40, pattern="holes")
add_batch_cases(cases, attention, "dense/", pattern="all", format="bf16", heads=64)

for format in FORMATS:
    cases.add(f"format/{format}", QUICK if format in INDEX_FORMATS[1:] else SMALL, attention, format=format, k=48)
for format in KV_FORMATS:
    cases.add(f"format/{format}/decode", QUICK, attention, format=format, **_DECODE)
    cases.add(f"format/{format}/slots", FULL, attention, format=format, slots=True, pattern="holes", **_DECODE)
    if "8" in format and not format.startswith("fp8_ds_v4"):
        cases.add(f"format/{format}/any_scales", QUICK, attention, format=format, any_scales=True, **_DECODE)
    if FORMATS[format].layout(576).dim == 576:
        cases.add(f"rope_apart/{format}", QUICK, attention, format=format, rope=64, **_DECODE)
    if len(FORMATS[format].layout(576).widths) > 1:
        size = SMALL if format == "fp8_ds_mla" else FULL
        cases.add(f"rope_free/{format}", size, attention, format=format, width=512, rope=0)
for format in (*_FAST_FORMATS, "bf16_split", "fp4_ds_v41"):
    for held in (each for each in HOLDINGS if can_hold(format, each)):
        size = SMALL if (format, held) == ("bf16", "layered") else QUICK if format in _FAST_FORMATS else FULL
        cases.add(f"held/{held}/{format}", size, attention, format=format, held=held, pattern="holes")
for format in _FAST_FORMATS:
    for page_size in (1, 2, 7, 16, 256):
        size = QUICK if page_size in (1, 7, 256) else FULL
        cases.add(f"page_size/{format}/{page_size}", size, attention, format=format, page_size=page_size, **_DECODE)
    for pattern in ("holes", "late", "window", "all"):
        cases.add(f"indices/{pattern}/{format}", QUICK, attention, format=format, pattern=pattern, **_DECODE)
    cases.add(f"counts/{format}", QUICK, attention, format=format, counts=True, rows=4, returns="lse,max", **_DECODE)
    cases.add(f"sink/{format}", QUICK, attention, format=format, sink=True, returns="", **_DECODE)
for format, dtype in (
    ("fp8_ds_mla", FP16),
    ("fp8_ds_mla", FP32),
    ("fp8_ds_v4", FP16),
    ("fp4_ds_v41", FP16),
    ("fp4_ds_v41", FP32),
    ("bf16", FP16),
    ("bf16", FP32),
    ("fp16", BF16),
    ("fp32", BF16),
    ("fp8_ascend_mla", FP16),
):
    size = QUICK if format == "fp8_ds_mla" else FULL
    cases.add(f"query/{label(dtype)}/{format}", size, attention, format=format, dtype=dtype, **_DECODE)
for dim, value_dim in (
    (1, None),
    (64, None),
    (100, 37),
    (128, None),
    (512, None),
    (576, 576),
    (576, 256),
    (1030, 1030),
):
    size = SMALL if dim == 100 else QUICK if dim in (128, 512, 576) else FULL
    cases.add(f"dim/{dim}/value_{value_dim or 'default'}", size, attention, format="bf16", dim=dim, value_dim=value_dim)

cases.add("slots", SMALL, attention, slots=True, pattern="holes", returns="")
cases.add("slots/one_token_pages", QUICK, attention, slots=True, page_size=1, format="bf16", held="by_token", **_DECODE)
cases.add("counts", SMALL, attention, counts=True, rows=2, returns="max")
cases.add("counts/no_indices", QUICK, attention, counts=True, pattern="all", rows=3)
cases.add("no_indices", SMALL, attention, pattern="all", lengths=(70, 3))
cases.add("no_indices/long", FULL, attention, pattern="all", lengths=(20000, 70), heads=64, capacity=1 << 17)
for heads in (16, 64):
    params = {"lengths": (40, 0, 300) * 7 + (6000,), "heads": heads, "capacity": 1 << 15, "returns": "lse,max"}
    cases.add(f"no_indices/one_long_row/h{heads}", QUICK, attention, pattern="all", sink=True, **params)
cases.add("no_indices/prefill", FULL, attention, 1, pattern="all", lengths=(600, 130), rows=(600, 70), heads=64)
cases.add("sink", SMALL, attention, sink=True, returns="lse,max", lengths=(150, 1, 0))
cases.add("rope_apart", SMALL, attention, rope=64)
cases.add("rope_apart/odd_split", FULL, attention, rope=100)
cases.add("rope_apart/fp8_ds_v4", QUICK, attention, rope=64, format="fp8_ds_v4")
cases.add("value_dim/fp8_ds_mla/576", QUICK, attention, value_dim=576)
cases.add("value_dim/fp8_ds_v4/448", QUICK, attention, value_dim=448, format="fp8_ds_v4")
cases.add("split_keys", SMALL, attention, k=600, lengths=(700,), heads=8, sink=True, returns="lse,max")
cases.add("k/0", SMALL, attention, k=0, returns="lse,max")
cases.add("k/16384", FULL, attention, k=16384, lengths=(40000, 9000), heads=64)

_WINDOW: dict[str, Any] = {"pattern": "window", "k": 128, "sink": True}
for first, second, changes, size in (
    ("fp8_ds_v4", "fp8_ds_v4", {"page_size": 2, "ratio": 4}, SMALL),
    ("fp8_ds_v4", "fp8_ds_v4", {"page_size": 2, "ratio": 128, "pattern": "all"}, QUICK),
    ("fp8_ds_v4", "fp8_ds_v4", {"slots": True, "counts": True}, QUICK),
    ("fp8_ds_v4", "fp8_ds_v4", {"k": 0}, QUICK),
    ("fp8_ds_v4", "fp8_ds_v4", {"lengths": (0, 0)}, QUICK),
    ("fp8_ds_v4", "bf16", {"dim": 512, "kind": "packed"}, QUICK),
    ("fp8_ds_v4", "fp8_ds_mla", {"width": 512}, FULL),
    ("fp8_ds_v41", "fp4_ds_v41", {"ratio": 2}, SMALL),
    ("fp8_ds_v41", "fp4_ds_v41", {"k": 512, "page_size": 32, "pattern": "holes"}, QUICK),
    ("fp8_ds_v4", "fp8_ds_v41", {"slots": True}, FULL),
    ("fp8_ds_mla", "fp8_ds_mla", {"page_size": 16}, QUICK),
    ("fp8_ds_mla", "bf16", {"pattern": "holes"}, SMALL),
    ("bf16", "bf16", {"counts": True}, QUICK),
    ("bf16_split", "int8_ascend_mla", {"page_size": 128}, FULL),
):
    name = f"extra/{first}+{second}/{'_'.join(f'{key}_{value}' for key, value in changes.items() if key != 'lengths')}"
    extra = {"format": second, "pattern": "sorted", "k": 70, **changes}
    heads = 8 if size == SMALL else 64
    cases.add(name.rstrip("/"), size, attention, format=first, lengths=(400, 2), heads=heads, extra=extra, **_WINDOW)

for heads in (1, 8, 12, 17, 96, 128):
    for k in (1, 133, 192, 2051):
        for rows in (1, 64, 65):
            is_cheap = rows == 1 or k == 1
            size = QUICK if rows != 64 and (k != 192 or rows == 1) else FULL
            params = {"heads": heads, "k": k, "lengths": (2600,), "rows": rows}
            cases.add(f"shape/h{heads}_k{k}_t{rows}", size, attention, int(k == 2051 and not is_cheap), **params)
for heads in (17, 65):
    cases.add(f"heads/{heads}", SMALL, attention, heads=heads, k=20, lengths=(30,))
for heads in (129, 192, 256):
    cases.add(f"heads/{heads}", FULL, attention, heads=heads, k=300, lengths=(900, 100))

for format in ("fp8_ds_mla", "bf16"):
    for magnitude in (0.1, 1, 30):
        for name, spread in (("flat", 0.05), ("peaked", 12), ("natural", 1.7 * magnitude**2)):
            params = {"format": format, "magnitude": magnitude, "spread": spread, "returns": "lse,max"}
            cases.add(f"softmax/{name}/{format}/x{magnitude}", QUICK, attention, **params, **_DECODE)
cases.add("softmax/flat", SMALL, attention, magnitude=0.1, spread=0.05)
cases.add("softmax/peaked", SMALL, attention, magnitude=30, spread=12)
cases.add("softmax/negative_scale", QUICK, attention, spread=-2, pattern="holes", returns="lse,max", **_DECODE)
cases.add("softmax/zero_scale", QUICK, attention, spread=0, pattern="holes", returns="lse,max", **_DECODE)
cases.add("softmax/fp16/x30", QUICK, attention, format="fp16", magnitude=30, **_DECODE)


def model_params(model: Model, format: str | None = None) -> dict[str, Any]:
    """What a model's attention layer passes."""
    params = {"format": format or model.kv_format, "dim": model.dim, "k": model.attended}
    if not model.window:
        return params
    return {**params, **_WINDOW, "k": model.window, "extra": {"pattern": "sorted", "k": model.attended, "ratio": 4}}


for model_name, model in MODELS.items():
    for ranks in (1, 2, 4, 8):
        params = {**model_params(model), "heads": model.heads // ranks}
        name, size = f"{model_name}/tp{ranks}", QUICK if ranks in (1, 8) else FULL
        cases.add(f"{name}/decode", size, attention, lengths=(9000, 1000), **params)
        cases.add(f"{name}/verify", size, attention, 1, lengths=uneven(9, 12000), rows=4, **params)
        cases.add(f"{name}/prefill", FULL, attention, 1, lengths=(5000, 130), rows=(150, 130), padding=3, **params)
    params = {**model_params(model, "bf16"), "heads": model.heads}
    cases.add(f"{model_name}/bf16/decode", QUICK, attention, lengths=(9000, 1000), **params)
    cases.add(f"{model_name}/bf16/prefill", FULL, attention, 1, lengths=(5000,), rows=(530,), kind="packed", **params)
cases.add("glm5next/in_fp8_ds_mla", QUICK, attention, heads=64, k=2051, width=512, lengths=(9000, 1000))

# Row counts on both sides of where kernels stop splitting keys, and of one and two waves over a GPU.
for heads in (16, 64, 128):
    for rows in (1, 3, 8, 16, 17, 33, 66, 67, 132, 133, 270):
        size = QUICK if rows in (1, 8, 33, 133) else FULL
        params = {"heads": heads, "k": 2048, "lengths": uneven(rows, 6000), "sink": rows % 2 == 0}
        cases.add(f"decode/h{heads}_t{rows}", size, attention, int(rows > 3), **params)
    params = {"heads": heads, "k": 2048, "lengths": uneven(7, 5000), "rows": (1, 8, 3, 0, 16, 2, 5), "padding": 5}
    cases.add(f"verify/ragged/h{heads}", QUICK, attention, 1, **params)
    for format in ("fp8_ds_mla", "bf16"):
        params = {"heads": heads, "k": 512, "lengths": (1100,), "rows": 1100, "format": format}
        cases.add(f"prefill/{format}/h{heads}", QUICK if heads == 64 else FULL, attention, 1, **params)
cases.add("decode/1m_context", FULL, attention, 1, True, heads=64, k=2048, lengths=(1 << 20, 5))


def _random_sparse_attention(t: Trial, roams: bool) -> Call:
    cache = draw.cache(t, KV_FORMATS if roams else ("fp8_ds_mla", "fp8_ds_v4", "bf16"), roams)
    pattern = t.random.choice(("sorted", "holes", "late", "window", "all"))
    return build.sparse_attention(
        t,
        heads=draw.size(t, 130) if roams else t.random.choice((8, 12, 16, 32, 64, 96, 128)),
        k=draw.size(t, 1000) if roams else t.random.choice((128, 512, 1024)),
        dtype=None if roams else BF16,
        pattern=pattern,
        slots=draw.flip(t, 0.3),
        counts=draw.flip(t, 0.3),
        sink=draw.flip(t, 0.3),
        extra={"k": draw.size(t, 300), "pattern": "holes"} if draw.flip(t, 0.2) else None,
        returns=t.random.choice(("", "lse", "lse,max")),
        magnitude=t.random.choice((0.1, 1, 30)),
        spread=t.random.choice((0.1, 2, 6)),
        **cache,
        **draw.requests(t, 1200, 4),
    )


draw.add_random_cases(cases, _random_sparse_attention, 32)
_WINDOWED: dict[str, Any] = {"format": "fp8_ds_v4", "pattern": "window", "k": 128, "sink": True, "heads": 64}
promises.add_promises(
    cases,
    tiny=partial(build.sparse_attention, rows=(2, 1), k=32, rope=64, counts=True, sink=True),
    serving={
        "": promises.over(build.sparse_attention, promises.LENGTHS, heads=128, k=2048),
        "ragged": promises.over(
            build.sparse_attention, promises.LENGTHS, k=2048, format="bf16", counts=True, **promises.RAGGED
        ),
        "two_caches": promises.over(
            build.sparse_attention, promises.LENGTHS, extra={"k": 512, "ratio": 4}, **_WINDOWED
        ),
    },
    largest=partial(build.sparse_attention, heads=64, k=2048, **promises.WIDE),
    growing=partial(build.sparse_attention, heads=64, k=2048, pattern="holes"),
)
