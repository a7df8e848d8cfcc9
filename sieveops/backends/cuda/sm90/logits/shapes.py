"""Chooses between the two logits kernels, and groups the rows for the chosen one. params.cuh explains the terms."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops._data.elements import MX_GROUP, Element, Elements
from sieveops._data.layout import Layout
from sieveops.backends.cuda.batch_view import BATCH_VIEW
from sieveops.backends.cuda.codec import constant
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.params import I32, I64, POINTER, Struct

PADDED_HEADS = (16, 32, 64)
ROW_BYTES = 128
PARAMS = Struct(
    "Params",
    batch=BATCH_VIEW,
    q=POINTER,
    weights=POINTER,
    out=POINTER,
    keys=POINTER,
    scales=POINTER,
    q_row_stride=I64,
    q_head_stride=I64,
    weights_stride=I64,
    out_stride=I64,
    key_page_stride=I64,
    key_stride=I64,
    scale_page_stride=I64,
    scale_stride=I64,
    clean_width=I64,
    heads=I32,
    dim=I32,
    first_row=I32,
    end_row=I32,
    skipped_length=I32,
    group_rows=I32,
    first_request=I32,
    groups_each=I32,
    num_groups=I32,
)
_OUTPUTS = (torch.float32, torch.float16, torch.bfloat16)
PASS_COLUMNS = 64
_WARP_KEYS = 32
_RAGGED_PASSES = 4  # up to here a tile costs what reading it does, so equal counts of tiles are equal work
_FEW_PASSES = 64  # over all rows: with no more, a quick start counts for more than a large group


class KeyForm(NamedTuple):
    """How keys are stored. Only the usual form is compiled for 16-bit logits."""

    scale_element: Element = Elements.FP32  # FP4 keys have such a scale once they are widened
    alignment: int = 16
    element: Element = Elements.E4M3

    @property
    def is_fp4(self) -> bool:
        return self.element == Elements.E2M1


# By the stored values' element, the scales' element, and the number of scales.
_FORMS = {
    (Elements.E4M3, Elements.FP32, 1): KeyForm(),
    (Elements.E4M3, Elements.UE8M0, 4): KeyForm(Elements.UE8M0),
    (Elements.E2M1, Elements.UE8M0, 4): KeyForm(element=Elements.E2M1),
}
KEY_FORMS = [form._replace(alignment=alignment) for form in _FORMS.values() for alignment in (16, 4)]


def key_form(layout: Layout, alignment: int) -> KeyForm | None:
    """None if the kernels cannot read this format: they copy a key's values and one word of scales."""
    scales = layout.scales
    if layout.rope or scales is None or (scales.count > 1 and layout.group != MX_GROUP):
        return None
    form = _FORMS.get((layout.values.element, scales.element, scales.count))
    return form and form._replace(alignment=16 if alignment >= 16 else 4)


class Shape(NamedTuple):
    source: str
    warpgroups: int
    passes: int
    blocks_per_sm: int
    bytes_before_queries: int  # in shared memory; the kernel asserts it
    stages: int = 1  # of each warp's keys

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    def shared_bytes(self, passes: int) -> int:
        return self.bytes_before_queries + passes * PASS_COLUMNS * ROW_BYTES

    def spec(self, padded_heads: int, dtype: torch.dtype, form: KeyForm) -> KernelSpec:
        defines = (
            ("WARPGROUPS", self.warpgroups),
            ("PASSES", self.passes),
            ("STAGES", self.stages),
            ("BLOCKS_PER_SM", self.blocks_per_sm),
            ("SHARED_BYTES", self.shared_bytes(self.passes)),
            ("HEADS", padded_heads),
            ("OUTPUT", constant(dtype)),
            ("KEY_ELEMENT", constant(form.element)),
            ("SCALE_ELEMENT", constant(form.scale_element)),
            ("KEY_ALIGNMENT", form.alignment),
        )
        return KernelSpec(f"sm90/logits/{self.source}", "indexer_logits", PARAMS, defines, ("QGMMA",))


DECODE = Shape("decode.cu", warpgroups=2, passes=8, blocks_per_sm=2, bytes_before_queries=49 << 10)
# Two stages keep as many bytes on their way as one of fp8 keys does.
FP4_DECODE = DECODE._replace(stages=2, passes=6, bytes_before_queries=57 << 10)
GENERAL = Shape("general.cu", warpgroups=4, passes=16, blocks_per_sm=1, bytes_before_queries=72 << 10)


class Groups(NamedTuple):
    """Fields of `Params`."""

    group_rows: int
    first_request: int = 0
    groups_each: int = 0
    num_groups: int = 0


class Plan(NamedTuple):
    shape: Shape
    padded_heads: int
    groups: Groups
    shared_bytes: int
    most_blocks: int  # that can have work


def variants() -> Iterator[KernelSpec]:
    for form, heads in product(KEY_FORMS, PADDED_HEADS):
        for shape in (_decode_shape(form), GENERAL) if form.alignment == 16 else (GENERAL,):
            yield from (shape.spec(heads, dtype, form) for dtype in (_OUTPUTS if form == KeyForm() else _OUTPUTS[:1]))


def pad_heads(heads: int) -> int:
    return next(each for each in PADDED_HEADS if each >= heads)


def general_groups(batch: Batch, cache: PagedCache, num_rows: int, rows: range, group_rows: int) -> Groups:
    """For general_scheduler.cuh, and `rows` of the batch's `num_rows`."""
    requests = batch.num_requests
    if not requests or batch.length_limit(cache) == 0:
        return Groups(group_rows)
    if batch.cu_seqlens_q is not None:
        return Groups(group_rows, num_groups=requests + len(rows) // group_rows)
    rows_each = max(num_rows // requests, 1)
    first, last = rows[0] // rows_each, rows[-1] // rows_each
    groups_each = _ceil_div(min(rows_each, len(rows)), group_rows)
    return Groups(group_rows, first, groups_each, (last - first + 1) * groups_each)


def plan(batch: Batch, cache: PagedCache, form: KeyForm, heads: int, num_rows: int, rows: range) -> Plan:
    """For scoring `rows` of the batch's `num_rows`."""
    padded_heads = pad_heads(heads)
    pass_rows, requests = PASS_COLUMNS // padded_heads, batch.num_requests
    limit = batch.length_limit(cache) if requests else 0
    is_ragged = batch.cu_seqlens_q is not None
    rows_each = max(num_rows // max(requests, 1), 1)
    most_rows = len(rows) if is_ragged else min(rows_each, len(rows))
    most_passes = _ceil_div(most_rows, pass_rows)

    decode = _decode_shape(form)
    passes = _RAGGED_PASSES if is_ragged else _ceil_div(most_passes, _ceil_div(most_passes, decode.passes))
    most_tiles = requests * _ceil_div(limit, decode.threads) * _ceil_div(most_passes, passes)
    has_few_rows = num_rows <= max(requests * passes, _FEW_PASSES) * pass_rows
    if has_few_rows and 0 < most_tiles <= INT32_MAX and form.alignment == 16 and _suits_decode(batch, cache):
        shared_bytes = decode.shared_bytes(min(most_passes, passes))
        return Plan(decode, padded_heads, Groups(passes * pass_rows), shared_bytes, most_tiles)

    groups = general_groups(batch, cache, num_rows, rows, GENERAL.passes * pass_rows)
    return Plan(GENERAL, padded_heads, groups, GENERAL.shared_bytes(min(most_passes, GENERAL.passes)), INT32_MAX)


def holds_key_runs(page_size: int) -> bool:
    """Whether decode.cu finds a warp's keys with one entry of the table."""
    return page_size >= _WARP_KEYS and page_size.bit_count() == 1


def _decode_shape(form: KeyForm) -> Shape:
    return FP4_DECODE if form.is_fp4 else DECODE


def _suits_decode(batch: Batch, cache: PagedCache) -> bool:
    is_dense = cache.dim == ROW_BYTES and cache.fields.values.stride(1) == cache.layout.values.num_bytes
    fits = batch.num_requests <= DECODE.threads and batch.lengths.numel() <= 2 * DECODE.threads
    return batch.block_table is not None and holds_key_runs(cache.page_size) and is_dense and fits


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
