import pytest
import torch

import sieveops as so
from sieveops.backends.ascend import attention
from sieveops.conformance import compare, oracle
from tests.backends.ascend import scenes
from tests.backends.ascend.scenes import SCALE, ints

VALID_COUNTS = [0, 1, 513, 0, 1025, 2048, 0]
SPLIT = {torch.bfloat16: "bf16_split", torch.float16: "fp16_split"}


def layouts(npu):
    return {(launch.op, launch.layout, launch.mode) for launch in npu.launches}


@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize("dtype", SPLIT, ids=str)
def test_buffers_go_from_full_to_empty_and_back(npu, dtype, width):
    cache, table = scenes.paged(SPLIT[dtype], [2100])
    q, lengths = torch.randn(7, 2, width).to(dtype), ints([2100] * 7)
    partly = scenes.plain_rows(lengths.tolist(), 2048, VALID_COUNTS)
    q, cache, indices, batch, out = npu.put((q, cache, partly.clone(), so.Batch(lengths, table), q[..., :512].clone()))
    for contents in (scenes.plain_rows(lengths.tolist(), 2048), torch.full_like(partly, -1), partly):
        indices.copy_(contents)
        empty = (contents < 0).all(1)
        got, lse, peak = npu.verify(
            so.sparse_attention, q, cache, indices, SCALE, batch=batch, return_lse=True, return_max=True, out=out
        )
        assert (got[empty] == 0).all() and lse[empty].isneginf().all() and peak[empty].isneginf().all()
    assert (npu.verify(so.sparse_attention, q, cache, indices, SCALE, batch=batch, out=out)[empty] == 0).all()


@pytest.mark.parametrize("options", [{}, {"plain_topk": True}, {"return_lse": True}], ids=str)
@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize("dtype", SPLIT, ids=str)
def test_mixed_batch(npu, dtype, width, options):
    arguments, batch = scenes.attention(SPLIT[dtype], width=width, dtype=dtype)
    npu.verify(so.sparse_attention, *arguments, batch=batch, **options)


def test_an_empty_shard_takes_no_weight_in_a_merge(npu):
    (q, cache, indices, _), batch = scenes.attention()
    shards = (torch.full_like(indices, -1), indices.where(indices < 70, -1), indices.where(indices >= 70, -1))
    parts = [npu.verify(so.sparse_attention, q, cache, each, SCALE, batch=batch, return_lse=True) for each in shards]
    out, lse = npu.verify(so.merge_partials, *map(list, zip(*parts, strict=True)))
    compare.attention(out, oracle.sparse_attention(q, cache, indices, SCALE, batch=batch), lse=lse)


@pytest.mark.parametrize(
    ("format", "dim", "width", "op"),
    [
        ("bf16_split", None, 576, "attention"),
        ("bf16_split", None, 512, "attention"),
        ("bf16", 512, 512, "attention"),
        ("int8_ascend_mla", None, 576, "quantized_attention"),
        ("int8_ascend_mla", None, 512, "quantized_attention"),
    ],
)
def test_plain_calls_read_the_paged_cache_in_place(npu, format, dim, width, op):
    arguments, batch = scenes.attention(format, heads=12, width=width, dim=dim)
    npu.verify(so.sparse_attention, *arguments, batch=batch)
    assert layouts(npu) == {("attention", "BSND", 0) if npu.chip == "a5" else (op, "PA_BSND", 0)}
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)
    assert layouts(npu) == {(op, "PA_BSND", 3)}


def test_only_a5_reads_fp8_in_place(npu):
    arguments, batch = scenes.attention("fp8_ascend_mla", heads=40)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)
    assert layouts(npu) == {("quantized_attention", "PA_BSND", 3) if npu.chip == "a5" else ("attention", "BSND", 0)}


def test_an_lse_needs_no_gather_on_a2_and_a3(npu):
    arguments, batch = scenes.attention()
    npu.verify(so.sparse_attention, *arguments, batch=batch, return_lse=True, plain_topk=True)
    assert layouts(npu) == {("attention", "BSND" if npu.chip == "a5" else "TND", 0)}


def test_an_fp16_query_does_not_misread_a_quantised_rope(npu):
    arguments, batch = scenes.attention("int8_ascend_mla", dtype=torch.float16)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)


@pytest.mark.parametrize("heads", [1, 12, 96, 128])
def test_head_counts(npu, heads):
    arguments, batch = scenes.attention(heads=heads, k=24)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)
    npu.verify(so.sparse_attention, *arguments, batch=batch, return_lse=True)


@pytest.mark.parametrize(
    ("format", "dim", "width"),
    [("bf16", 576, 576), ("fp8", 576, 576), ("fp8_ds_mla", None, 576), ("fp8_ds_mla_nope", None, 512)],
)
def test_other_formats_are_gathered(npu, format, dim, width):
    arguments, batch = scenes.attention(format, width=width, dim=dim, k=40)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)
    assert layouts(npu) == {("attention", "BSND", 0)}


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        ({"format": "fp8_ds_mla", "dtype": torch.float32}, {}),
        ({"format": "bf16", "dim": 128, "width": 128}, {}),
        ({"heads": 129}, {}),
        ({}, {"value_dim": 576}),
        ({}, {"batch_invariant": True}),
    ],
    ids=str,
)
def test_what_the_vendor_cannot_do_runs_as_pytorch_ops(npu, scene, options):
    arguments, batch = npu.put(scenes.attention(k=24, **scene))
    options = {"batch": batch, "return_lse": True, **options}
    compare.verify(so.sparse_attention, so.sparse_attention(*arguments, **options), *arguments, **options)
    assert not npu.launches


def test_a_strided_cache_is_not_copied(npu):
    (q, cache, indices, _), batch = scenes.attention()
    pools = npu.put([torch.stack((torch.full_like(plane, torch.nan), plane), 1) for plane in cache.planes])
    layer = so.PagedCache("bf16_split", *(pool[:, 1] for pool in pools))
    npu.verify(so.sparse_attention, q, layer, indices, SCALE, batch=batch, plain_topk=True)


def test_odd_page_size(npu):
    arguments, batch = scenes.attention(page_size=24)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)


@pytest.mark.parametrize("return_lse", [False, True])
def test_holes_and_unseen_indices_are_ignored(npu, return_lse):
    (q, cache, indices, _), batch = scenes.attention()
    indices[:, [0, 5, 9, 11]] = ints([-1, -7, 128, 2**31 - 1])
    batch.block_table[2, 3] = -1
    counts = ints([9, 200, 100, 0, -3, 160])
    npu.verify(so.sparse_attention, q, cache, indices, SCALE, batch=batch, counts=counts, return_lse=return_lse)


@pytest.mark.parametrize("return_lse", [False, True])
def test_every_row_reaches_the_last_slots_and_repeats_count(npu, return_lse):
    cache = so.PagedCache("bf16_split", torch.randn(1, 16, 512).bfloat16(), torch.randn(1, 16, 64).bfloat16())
    q = torch.randn(8, 2, 576).bfloat16()
    for slots in (torch.arange(15, 5, -1).repeat(8, 1), torch.randint(16, (8, 50))):
        npu.verify(so.sparse_attention, q, cache, slots, SCALE, batch=None, return_lse=return_lse)


def test_a_promised_row_may_be_blanked_as_padding(npu):
    (q, cache, indices, _), batch = scenes.attention()
    indices[[2, 5]] = -1
    out = npu.verify(so.sparse_attention, q, cache, indices, SCALE, batch=batch, plain_topk=True)
    assert (out[[0, 2, 5]] == 0).all() and layouts(npu) == {("attention", "PA_BSND", 3)}


def test_a_broken_promise_stays_in_bounds(npu):
    (q, cache, indices, _), batch = scenes.attention()
    want = oracle.sparse_attention(q, cache, indices, SCALE, batch=batch, rows=[0, 1, 2, 3])
    indices[4:, 3], batch.block_table[2, 1] = 2**31 - 1, -5
    q, cache, indices, batch = npu.put((q, cache, indices, batch))
    compare.attention(so.sparse_attention(q, cache, indices, SCALE, batch=batch, plain_topk=True).cpu()[:4], want)


@pytest.mark.parametrize("plain_topk", [False, True])
def test_sinks(npu, plain_topk):
    arguments, batch = scenes.attention(heads=6)
    sink = torch.tensor([-torch.inf, -3, 0, 5, 9, torch.inf])
    npu.verify(so.sparse_attention, *arguments, batch=batch, sink=sink, plain_topk=plain_topk)
    assert (npu.launches[0].layout == "PA_BSND") == (plain_topk and npu.chip == "a5")


@pytest.mark.parametrize(("format", "dim"), [("fp8_ds_v4", None), ("bf16", 512)])
def test_deepseek_v4_window_with_compressed_tokens_and_a_sink(npu, format, dim):
    (q, cache, _, _), batch = scenes.attention(format, width=512, dim=dim)
    compressed, table = scenes.paged(format, [length // 4 for length in scenes.KV_LENGTHS], 16, dim)
    extra_batch = so.Batch.causal(batch.lengths, table, cu_seqlens_q=batch.cu_seqlens_q, compress_ratio=4)
    window = oracle.window_indices(batch.row_lengths(6), 128)
    options = {"sink": torch.randn(4), "extra_cache": compressed, "extra_batch": extra_batch, "return_lse": True}
    q, rope = q.split((448, 64), 2)
    for picks in (scenes.plain_rows(extra_batch.row_lengths(6).tolist(), 40), None):
        npu.verify(
            so.sparse_attention, q, cache, window, SCALE, batch=batch, q_rope=rope, extra_indices=picks, **options
        )


def test_rows_and_columns_are_cut_to_fit(npu, monkeypatch):
    monkeypatch.setattr(attention, "_SCRATCH_BYTES", 1)
    monkeypatch.setattr(attention, "MAX_COLUMNS", 200)
    (q, cache, indices, _), batch = scenes.attention()
    npu.verify(so.sparse_attention, q, cache, None, SCALE, batch=batch, return_max=True, value_dim=100)
    assert len(npu.launches) == 6 * 3
    npu.verify(so.sparse_attention, q, cache, indices, SCALE, batch=batch, plain_topk=True)
    assert len(npu.launches) == 6


def test_a_large_rope_free_cache_gets_no_zero_rope_of_its_own_size(npu, monkeypatch):
    monkeypatch.setattr(attention, "MAX_ROPE_FREE_SLOTS", 100)
    arguments, batch = scenes.attention("bf16", width=512, dim=512)
    npu.verify(so.sparse_attention, *arguments, batch=batch, plain_topk=True)
    assert layouts(npu) == {("attention", "BSND", 0)}
    explanation = so.explain(so.sparse_attention, *npu.put(arguments), batch=npu.put(batch), plain_topk=True)
    assert "slots is gathered" in str(explanation)


def test_the_vendor_never_gets_an_empty_tensor(npu):
    (q, cache, indices, _), batch = scenes.attention()
    npu.verify(so.sparse_attention, q, cache, indices[:, :0], SCALE, batch=batch, plain_topk=True)
    no_pages = so.PagedCache.zeros("bf16_split", 0, 64)
    npu.verify(so.sparse_attention, q, no_pages, indices, SCALE, batch=batch, return_lse=True)
    assert not npu.launches
