"""A format is its description: its sizes follow from it, and no backend guesses at an element."""

import pytest
import torch

import sieveops as so
from sieveops._data.elements import BYTE, Codec, Element, Elements
from sieveops._data.formats import FORMATS
from sieveops._data.layout import Field, Format, Layout, Plane
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._dispatch.selection import resolve
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape


@pytest.fixture
def int4_format(monkeypatch):
    int4 = Element("int4", 4, BYTE, 7.0)
    values, scales = Field(int4, 128), Field(Elements.FP16, 4, 64)
    layout = Layout((Plane("bytes", BYTE, (72,)),), Codec(int4, "absmax"), values, None, scales, None, 32, 32)
    monkeypatch.setitem(FORMATS, "int4", Format("index", (128,), lambda _: layout))


def test_elements_under_a_byte_get_their_true_width(int4_format):
    cache = so.PagedCache("int4", torch.zeros(3, 16, 72, dtype=torch.uint8))
    assert (cache.dim, cache.fields.values.shape, cache.fields.scales.shape) == (128, (3, 16, 64), (3, 16, 8))


@pytest.mark.parametrize("op", ["store", "gather", "indexer_logits", "indexer_topk", "sparse_attention"])
def test_every_backend_declines_an_element_that_it_cannot_decode(int4_format, op):
    for hardware in KNOWN_HARDWARE.values():
        explanation = explain_sample(op, hardware, Shape("int4"))
        assert explanation.backend is None
        assert "does not decode int4 elements" in str(explanation)


def test_an_op_that_reads_no_element_runs_on_any_format(int4_format):
    assert explain_sample("to_slots", KNOWN_HARDWARE["cpu"], Shape("int4")).backend == "torch"


@pytest.mark.parametrize(
    ("op", "format", "extra", "on_hopper"),
    [
        ("indexer_topk", "fp4_index", None, "cuda_sm90"),
        ("sparse_attention", "fp8_ds_v41", None, "cuda_sm90"),
        ("sparse_attention", "fp8_ds_v41", "fp4_ds_v41", "cuda_sm90"),
        ("sparse_attention", "fp8_ds_v4", "fp8_ds_v41", "triton"),
        ("sparse_attention", "fp8_ds_mla_nope", "fp8_ds_v41", "triton"),  # as many bytes a token
    ],
)
def test_kernels_that_cannot_read_deepseek_v41s_formats_say_why(op, format, extra, on_hopper):
    for hardware in (each for each in KNOWN_HARDWARE.values() if each.device_type == "cuda"):
        call = explain_sample(op, hardware, Shape(format, heads=64)).combination
        if extra:
            call = call._replace(extra_cache=call.cache._replace(format=extra), features=frozenset({"extra_cache"}))
        explanation, best = resolve(call, None, OPS[op].parts), on_hopper if hardware.name == "sm90" else "triton"
        assert explanation.backend == best
        undeclined = {each.name for each in explanation.candidates if each.supported or not each.reasons}
        assert undeclined == {best, "triton", "torch"}


@pytest.mark.parametrize("name", FORMATS)
def test_the_fields_fill_the_planes(name):
    layout = FORMATS[name].layout((*FORMATS[name].dims, 24)[0])
    fields = (layout.values, layout.rope, layout.padding, None if layout.scale_rule == "fixed" else layout.scales)
    assert sum(field.num_bytes for field in fields if field) == layout.bytes_per_token
    assert layout.codec.element is layout.values.element
