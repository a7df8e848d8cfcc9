"""A field list that differs from its C++ struct in any way does not compile, and values go in only by name."""

import pickle
import struct

import pytest

from sieveops.backends.cuda.jit import CompileError, KernelSpec, compile_kernel
from sieveops.backends.cuda.params import F32, I32, I64, POINTER, U32, Array, Enum, Struct

SOURCE = """
#include "include/common.cuh"
enum Mode : int { COPY, ADD };
struct Span { i64 stride; int length; };
struct Params { int rows; float* out; Span spans[2]; float scale; Mode mode; int first, last; };
extern "C" __global__ void kernel(const __grid_constant__ Params params) { *params.out = params.scale; }
"""
SPAN = Struct("Span", stride=I64, length=I32)
FIELDS = {"rows": I32, "out": POINTER, "spans": Array(SPAN, 2), "scale": F32, "mode": Enum("Mode", ["COPY", "ADD"])}
PARAMS = Struct("Params", **FIELDS, first=I32, last=I32)


def changed(**fields):
    return Struct("Params", **PARAMS.fields | fields)


@pytest.fixture
def compile_with(tmp_path):
    def compile_with(params, source=SOURCE):
        (tmp_path / "kernel.cu").write_text(source)
        return compile_kernel(KernelSpec(str(tmp_path / "kernel.cu"), "kernel", params), "sm90")

    return compile_with


def test_the_right_list_compiles(compile_with):
    assert compile_with(PARAMS).cubin


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (Struct("Params", **FIELDS, last=I32, first=I32), "Params::last at byte 56"),
        (Struct("Params", **FIELDS, first=I32, end=I32), 'no member "end"'),
        (Struct("Params", **FIELDS, first=I32), "binding"),
        (changed(more=I32), 'no member "more"'),
        (changed(scale=I32), "Params::scale as int"),
        (changed(rows=U32), "Params::rows as u32"),
        (changed(rows=I64), "Params::rows as i64"),
        (changed(out=I64), "Params::out as i64"),
        (changed(spans=Array(Struct("Span", stride=POINTER, length=I32), 2)), "Span::stride as a pointer"),
        (changed(spans=Array(SPAN, 1)), r"Params::spans as Span\[1\]"),
        (changed(mode=Enum("Mode", ["ADD", "COPY"])), "Mode::ADD as 0"),
        (SPAN, "kernel must take one Span"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_list_is_refused(compile_with, params, message):
    with pytest.raises(CompileError, match=f"error.*{message}"):
        compile_with(params)


def test_a_field_that_hides_in_padding_is_refused(compile_with):
    with pytest.raises(CompileError, match=r"error.*binding"):
        compile_with(PARAMS, SOURCE.replace("int rows;", "int rows, columns;"))


def test_values_land_at_their_offsets_whatever_the_keywords_order():
    spans = SPAN.fill(length=4, stride=3) + SPAN.fill(stride=5, length=6)
    fill = pickle.loads(pickle.dumps(PARAMS)).partial(last=9, scale=0.5, rows=1)
    packed = struct.pack(f"={PARAMS.format}", *fill(first=8, mode=1, spans=spans, out=2))
    assert packed == struct.pack("iPqiqi0qfiii", 1, 2, 3, 4, 5, 6, 0.5, 1, 8, 9)


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda: SPAN.fill(stride=1), "Span.fill.*missing.*length"),
        (lambda: SPAN.fill(stride=1, length=2, width=3), "unexpected.*width"),
        (lambda: SPAN.fill(1, 2), "positional"),
        (lambda: SPAN.partial(stride=1)(), "missing.*length"),
        (lambda: SPAN.partial(width=1), "Span has no field width"),
    ],
)
def test_a_missing_or_unknown_keyword_is_refused(fill, message):
    with pytest.raises(TypeError, match=message):
        fill()
