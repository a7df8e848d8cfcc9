import pytest
import torch

import sieveops as so
from sieveops._data.formats import FORMATS
from sieveops.conformance import compare, oracle
from tests.backends.ascend import scenes
from tests.backends.ascend.scenes import ints


@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_merge_with_empty_parts(npu, dtype, with_sink):
    outs, lses = torch.randn(3, 5, 2, 64).to(dtype), torch.randn(3, 5, 2)
    lses[:, 0], lses[0, 1], lses[1, 2], lses[2, 3] = -torch.inf, -torch.inf, torch.inf, torch.nan
    lses[:, 4] += 30000
    outs[~lses.isfinite()] = torch.nan
    out, lse = npu.verify(so.merge_partials, outs, lses, sink=torch.tensor([0.5, -torch.inf]) if with_sink else None)
    assert (out[0] == 0).all() and lse[0].isneginf().all()
    assert len(npu.launches) == (npu.chip != "a5")


@pytest.mark.parametrize(("parts", "dim"), [(17, 64), (2, 576), (2, 5)])
def test_merge_beyond_the_vendors_limits(npu, parts, dim):
    npu.verify(so.merge_partials, torch.randn(parts, 3, 2, dim), torch.randn(parts, 3, 2))
    assert not npu.launches


@pytest.mark.parametrize("format", FORMATS)
def test_store_skips_slots_outside_the_cache(npu, format):
    want, _ = scenes.paged(format, [20], 16, None if FORMATS[format].dims else 576)
    cache = npu.put(so.PagedCache(format, *(plane.clone() for plane in want.planes)))
    for slots in (ints([21, -1, 3, want.num_slots, -1]), ints([-1] * 5)):
        values = torch.randn(5, want.dim).bfloat16()
        values[[1, 3, 4]] = torch.nan
        so.store(cache, *npu.put((values, slots)))
        oracle.store(want, values, slots)
        for got, expected in zip(cache.planes, want.planes, strict=True):
            compare.same_bits(got, expected)
    assert {launch.op for launch in npu.launches} == {"scatter"}
    npu.verify(so.gather, cache, ints([21, -1, 3]))


def test_topk_on_rows_padded_with_minus_infinity(npu):
    scores = torch.randn(3, 8193)
    scores[:, 5000:] = -torch.inf
    npu.verify(so.topk, scores, 2048, lengths=ints([8193, 100, 0]), return_scores=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantize_query(npu, dtype):
    npu.verify(so.quantize_query, torch.randn(3, 4, 128), torch.randn(3, 4), dtype=dtype)


def test_the_steps_stay_on_the_device(npu):
    q, table, slots = torch.randn(3, 4, 128).bfloat16(), torch.randn(9, 64), torch.tensor([8, -1, 20])
    steps = {"rotary": so.Rotary(table, slots, offset=0, interleaved=False), "hadamard": True}
    norm, cache = so.Norm(*torch.randn(2, 128), center=True), npu.put(so.PagedCache.zeros("fp4_index", 2, 16))
    npu.verify(so.transform, q, norm=norm, **steps)
    npu.verify(so.quantize_query, q, torch.randn(3, 4), fp4=True, **steps)
    so.store(cache, *npu.put((q[:, 0], slots)), **npu.put({"norm": norm, **steps}))
    compare.stored(cache, q[:, 0], slots, norm=norm, **steps)


def test_a_decode_step_needs_only_the_device(npu):
    device, formats = npu.device, so.preferred_formats(npu.device)
    kv, index = (so.PagedCache.zeros(format, 4, 64, device=device) for format in (formats.kv, formats.index))
    slots, table, lengths = npu.put((torch.arange(256), ints([[2, 0], [3, 1]]), ints([100, 20])))
    so.store(kv, torch.randn(256, 576).to(device), slots)
    so.store(index, torch.randn(256, 128).to(device), slots)
    batch = so.Batch.causal(lengths, table)
    q, weights = npu.verify(so.quantize_query, torch.randn(2, 32, 128), torch.randn(2, 32), dtype=formats.query_dtype)
    picks = npu.verify(so.indexer_topk, q, weights, index, batch, 64)
    assert npu.launches[0][:2] == ("quantized_indexer", "PA_BSND")
    npu.verify(so.sparse_attention, torch.randn(2, 12, 576).bfloat16(), kv, picks, 0.1, batch=batch, plain_topk=True)
    assert npu.launches[0][:2] == ("attention", "PA_BSND")
