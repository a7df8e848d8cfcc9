"""Every cache format, described once as data. The names and the bytes are a stored format and never change."""

from typing import Literal

import torch

from sieveops._data.elements import BYTE, Codec, Codecs, Element, Elements
from sieveops._data.layout import Field, Format, Layout, Plane


def _bytes(*sections: int) -> tuple[Plane, ...]:
    return (Plane("bytes", BYTE, sections),)


def _of_one_width(role: Literal["kv", "index"], layout: Layout) -> Format:
    return Format(role, (layout.dim,), lambda _: layout)


def _plain(element: Element) -> Format:
    def layout(dim: int) -> Layout:
        return Layout((Plane("values", element.dtype, (dim,)),), Codec(element), Field(element, dim))

    return Format("any", (), layout)


def _split(element: Element) -> Format:
    planes = (Plane("latent", element.dtype, (512,)), Plane("rope", element.dtype, (64,)))
    return _of_one_width("kv", Layout(planes, Codec(element), Field(element, 512), Field(element, 64, plane=1)))


def _scaled(
    planes: tuple[Plane, ...],
    codec: Codec,
    count: int,
    scales: Field,
    rope: Field | None = None,
    *,
    padding: Field | None = None,
    write_group: int = 0,
) -> Layout:
    """A layout whose records begin with `count` values."""
    group = count // scales.count
    return Layout(planes, codec, Field(codec.element, count), rope, scales, padding, group, write_group or group)


def _fp8(dim: int) -> Layout:
    planes = (Plane("values", BYTE, (dim,)), Plane("scale", torch.float32, (1,)))
    return _scaled(planes, Codecs.FP8_FIXED, dim, Field(Elements.FP32, 1, plane=1))


def _fp8_index(dim: int) -> Layout:
    return _scaled(_bytes(dim, 4), Codecs.FP8_POW2, dim, Field(Elements.FP32, 1, section=1))


def _index_split(codec: Codec, scale: Element, dim: int) -> Layout:
    planes = (Plane("values", BYTE, (dim,)), Plane("scales", scale.dtype, (1,)))
    return _scaled(planes, codec, dim, Field(scale, 1, plane=1))


def _ascend_mla(codec: Codec) -> Format:
    scales, rope = Field(Elements.FP32, 4, 640), Field(Elements.BF16, 64, 512)
    return _of_one_width("kv", _scaled(_bytes(656), codec, 512, scales, rope))


FORMATS: dict[str, Format] = {
    "bf16": _plain(Elements.BF16),
    "fp16": _plain(Elements.FP16),
    "fp32": _plain(Elements.FP32),
    "bf16_split": _split(Elements.BF16),
    "fp16_split": _split(Elements.FP16),
    "fp8": Format("any", (), _fp8),
    "fp8_ds_mla": _of_one_width(
        "kv", _scaled(_bytes(656), Codecs.FP8_POW2, 512, Field(Elements.FP32, 4, 512), Field(Elements.BF16, 64, 528))
    ),
    "fp8_ds_mla_nope": _of_one_width("kv", _scaled(_bytes(528), Codecs.FP8_POW2, 512, Field(Elements.FP32, 4, 512))),
    "fp8_ds_v4": _of_one_width(
        "kv",
        _scaled(
            _bytes(576, 8),
            Codecs.FP8_POW2,
            448,
            Field(Elements.UE8M0, 7, section=1),
            Field(Elements.BF16, 64, 448),
            padding=Field(Elements.UE8M0, 1, 7, section=1),
        ),
    ),
    "fp8_ascend_mla": _ascend_mla(Codecs.FP8_POW2),
    "int8_ascend_mla": _ascend_mla(Codecs.INT8_ABSMAX),
    "fp8_index": Format("index", (128, 64, 32), _fp8_index),
    "fp8_index_ue8m0": _of_one_width(
        "index", _scaled(_bytes(128, 4), Codecs.FP8_POW2, 128, Field(Elements.UE8M0, 4, section=1), write_group=128)
    ),
    "fp8_index_split": Format("index", (128, 64, 32), lambda dim: _index_split(Codecs.FP8_POW2, Elements.FP32, dim)),
    "int8_index_split": _of_one_width("index", _index_split(Codecs.INT8_ABSMAX, Elements.FP16, 128)),
    "fp8_ds_v41": _of_one_width("kv", _scaled(_bytes(528), Codecs.FP8_POW2, 512, Field(Elements.UE8M0, 16, 512))),
    "fp4_ds_v41": _of_one_width("kv", _scaled(_bytes(288), Codecs.NVFP4, 512, Field(Elements.E4M3, 32, 256))),
    "fp4_index": _of_one_width("index", _scaled(_bytes(64, 4), Codecs.MXFP4, 128, Field(Elements.UE8M0, 4, section=1))),
}


def find_format(name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"format must be a format's name, such as 'fp8_ds_mla', got {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name]
