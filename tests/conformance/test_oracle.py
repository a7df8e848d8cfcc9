"""The oracle against values worked out by hand, and the comparers on both sides of their bounds."""

import math
import struct

import pytest
import torch

import sieveops as so
from sieveops.conformance import compare, oracle


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def stored_bytes(format, row, page_size=1, slot=0):
    cache = so.PagedCache.zeros(format, 1, page_size)
    oracle.store(cache, torch.tensor([row]), ints([slot]))
    return bytes(cache.planes[0].flatten().tolist())


# 448 is 0x7E in e4m3, and 1.0 is 0x3F80 in bf16.
VALUES, ROPE, TWOS = b"\x7e" * 512, b"\x80\x3f" * 64, struct.pack("4f", 2, 2, 2, 2)


@pytest.mark.parametrize(
    ("format", "row", "expected"),
    [
        ("fp8_ds_mla", [896.0] * 512 + [1.0] * 64, VALUES + TWOS + ROPE),
        ("fp8_ds_mla", [896.0] * 512, VALUES + TWOS + bytes(128)),
        ("fp8_ds_mla_nope", [896.0] * 512, VALUES + TWOS),
        ("fp8_ascend_mla", [896.0] * 512 + [1.0] * 64, VALUES + ROPE + TWOS),
        ("int8_ascend_mla", [-254.0] * 512 + [1.0] * 64, b"\x81" * 512 + ROPE + TWOS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_token_has_the_published_bytes(format, row, expected):
    assert stored_bytes(format, row) == expected


@pytest.mark.parametrize(
    ("format", "row", "values", "scales"),
    [
        ("fp8_index", [896.0] * 128, VALUES[:128], TWOS[:4]),
        ("fp8_index_ue8m0", [896.0] * 128, VALUES[:128], b"\x80" * 4),
        ("fp8_ds_v4", [896.0] * 448 + [1.0] * 64, VALUES[:448] + ROPE, b"\x80" * 7 + b"\0"),
    ],
    ids=["fp8_index", "fp8_index_ue8m0", "fp8_ds_v4"],
)
def test_a_planar_page_holds_all_values_and_then_all_scales(format, row, values, scales):
    assert stored_bytes(format, row, page_size=2, slot=1) == bytes(len(values)) + values + bytes(len(scales)) + scales


@pytest.mark.parametrize(("amax", "scale"), [(448, 1), (448 + 2**-15, 2), (224, 0.5), (0, 2**-22)])
def test_the_scale_is_the_smallest_power_of_two_that_fits(amax, scale):
    assert stored_bytes("fp8_index", [float(amax)] * 128)[128:] == struct.pack("f", scale)


def test_a_ragged_causal_batch_sees_what_it_should():
    batch = so.Batch.causal(ints([9, 4]), ints([[2, 0], [9, 1]]), cu_seqlens_q=ints([0, 2, 3]), compress_ratio=2)
    slots = oracle.to_slots(ints([[0, 3, 4]] * 4), batch, so.PagedCache.zeros("bf16", 3, 3, dim=1))
    assert slots.tolist() == [[6, 0, -1], [6, 0, -1], [-1] * 3, [-1] * 3]


def test_topk_by_hand():
    positions, scores = oracle.topk(
        torch.tensor([[-0.0, math.nan, 0.0, 3, -math.inf], [-math.inf, 1, math.nan, 2, 9]]), 3
    )
    assert positions.tolist() == [[0, 2, 3], [1, 3, 4]]
    assert scores.tolist() == [[0, 0, 3], [1, 2, 9]]
    assert oracle.topk(torch.tensor([[-0.0, 0.0, 5, 7]]), 1, lengths=ints([2]))[0].tolist() == [[0]]


@pytest.fixture
def keys():
    return so.PagedCache("fp32", torch.tensor([[[1.0, 0], [0, 1], [-1, 0]]]))


def test_logits_by_hand_and_their_bound(keys):
    q, weights = torch.tensor([[[2.0, 3], [-1, 1]]]), torch.tensor([[1.0, -2]])
    want = oracle.indexer_logits(q, weights, keys, so.Batch(ints([2])))
    assert want.values.tolist() == [[2, 1, -math.inf]]
    assert want.magnitudes.tolist() == [[4, 5, 0]]
    compare.logits(torch.tensor([[2.0019, 1, -math.inf]]), want)
    compare.logits(torch.tensor([[2, 1, math.nan]]), want, clean=False)
    for wrong in ([2.0021, 1, -math.inf], [2, math.nan, -math.inf], [2, 1, -1e38]):
        with pytest.raises(compare.Mismatch):
            compare.logits(torch.tensor([wrong]), want)


def test_picks_may_differ_only_within_the_margin():
    values = torch.tensor([[5, 1, 1.0005, 0.99]], dtype=torch.float64)
    want = oracle.Logits(values, torch.ones_like(values), values > 0, ints([4]))
    compare.picks(ints([[0, 2]]), want, 2)
    compare.picks(ints([[0, 1]]), want, 2)
    for wrong in ([0, 3], [1, 2], [2, 0], [0, 0], [0, -1], [0, 4]):
        with pytest.raises(compare.Mismatch):
            compare.picks(ints([wrong]), want, 2)


def test_attention_by_hand_and_its_bounds(keys):
    q, sink = torch.tensor([[[1.0, 0]]], dtype=torch.float16), torch.tensor([math.log(5)])
    want = oracle.sparse_attention(q, keys, ints([[0, 1, -1, 1, 7]]), math.log(3), batch=None, sink=sink)
    torch.testing.assert_close(want.out.float(), torch.tensor([[[0.3, 0.2]]]))
    assert (want.lse.item(), want.max.item()) == pytest.approx((math.log(5), math.log(3)))
    compare.attention((want.out * 1.005).half(), want, lse=want.lse.float() + 1e-4)
    with pytest.raises(compare.Mismatch, match="L2"):
        compare.attention((want.out * 1.007).half(), want)
    with pytest.raises(compare.Mismatch, match="lse"):
        compare.attention(want.out.half(), want, lse=want.lse.float() + 2e-4)


def test_the_bound_widens_only_for_keys_that_rounding_changes(keys):
    def rounded():
        return oracle.sparse_attention(torch.ones(1, 1, 2).bfloat16(), keys, ints([[0, 1]]), 1.0, batch=None).rounded

    assert not rounded()
    keys.planes[0].mul_(1.003)
    assert rounded()
