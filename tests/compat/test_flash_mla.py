import math
import sys
import weakref

import pytest
import torch

import sieveops as so
from sieveops.compat import flash_mla
from sieveops.conformance import compare, oracle

KV_FORMATS = {"fp8_ds_mla": None, "fp8_ds_v4": None, "fp8_ds_mla_nope": "V32_NO_ROPE", "fp8_ds_v41": None, "bf16": None}


def padded_cache(format, page_size, num_slots=700):
    """A cache with gaps between its pages, and its plane as FlashMLA takes it."""
    num_pages = -(-num_slots // page_size)
    row = so.PagedCache.zeros(format, 1, 1, dim=576 if format == "bf16" else None).planes[0]
    used = page_size * row.shape[2]
    plane = row.new_zeros((num_pages, (used // 576 + 1) * 576))[:, :used].view(num_pages, page_size, 1, -1)
    cache = so.PagedCache(format, plane)
    oracle.store(cache, torch.randn(cache.num_slots, cache.dim), torch.arange(cache.num_slots))
    return cache, plane if format == "bf16" else plane.view(torch.float8_e4m3fn)


def some_indices(*shape, num_slots=700):
    """The first row is empty."""
    indices = torch.randint(0, num_slots, shape, dtype=torch.int32).masked_fill_(torch.rand(shape) < 0.2, -1)
    indices[0, 0] = -1
    return indices


def some_sink(heads):
    return torch.cat([torch.tensor([-torch.inf, torch.inf]), torch.randn(heads - 2) + 4])


def decode(module, q, plane, indices, **options):
    schedule, splits = module.get_mla_metadata()
    return module.flash_mla_with_kvcache(q, plane, None, None, 512, schedule, splits, indices=indices, **options)


def second_cache(requests, rows_each, k, page_size, format="fp8_ds_v4"):
    cache, plane = padded_cache(format, page_size)
    return cache, {
        "extra_k_cache": plane,
        "extra_indices_in_kvcache": some_indices(requests, rows_each, k),
        "topk_length": torch.randint(0, k + 1, (requests,), dtype=torch.int32),
        "extra_topk_length": torch.randint(0, k + 1, (requests,), dtype=torch.int32),
    }


def assert_attention(out, lse, want, largest=None):
    is_empty = want.lse.isneginf()
    assert is_empty.any() and lse[is_empty].isposinf().all()
    compare.attention(out, want, lse=lse.masked_fill(is_empty, -torch.inf), max=largest)


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        atol, rtol = (2e-2, 2e-2) if ours.dtype == torch.bfloat16 else (2e-4, 1e-4)
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=rtol)


@pytest.mark.parametrize("format", KV_FORMATS)
@pytest.mark.parametrize(("page_size", "heads", "k"), [(2, 64, 64), (53, 12, 133), (69, 3, 1), (576, 17, 70)])
def test_decode(device, format, page_size, heads, k):
    cache, plane = padded_cache(format, page_size)
    q, indices, sink = torch.randn(3, 2, heads, cache.dim).bfloat16(), some_indices(3, 2, k), some_sink(heads)
    indices[1, 1, 0] = 2**31 - 1
    out, lse = decode(flash_mla, q, plane, indices, attn_sink=sink, kv_format=KV_FORMATS[format])
    assert out.shape == (3, 2, heads, 512) and lse.shape == (3, heads, 2)
    want = oracle.sparse_attention(
        q.flatten(0, 1), cache, indices.flatten(0, 1), cache.dim**-0.5, batch=None, sink=sink
    )
    assert_attention(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), want)


@pytest.mark.parametrize(
    ("first", "second", "kv_format"),
    [
        ("fp8_ds_v4", "fp8_ds_v4", None),
        ("fp8_ds_v41", "fp8_ds_v41", None),
        ("fp8_ds_v41", "fp4_ds_v41", None),
        ("fp8_ds_v41", "fp4_ds_v41", "V41"),
    ],
)
def test_decode_with_lengths_and_a_second_cache(device, first, second, kv_format):
    (cache, plane), (extra, options) = padded_cache(first, 69), second_cache(4, 3, 50, 2, second)
    q, indices = torch.randn(4, 3, 8, 512).bfloat16(), some_indices(4, 3, 50)
    out, lse = decode(flash_mla, q, plane, indices, softmax_scale=0.1, kv_format=kv_format, **options)
    want = oracle.sparse_attention(
        q.flatten(0, 1),
        cache,
        indices.flatten(0, 1),
        0.1,
        batch=None,
        counts=options["topk_length"].repeat_interleave(3),
        extra_cache=extra,
        extra_indices=options["extra_indices_in_kvcache"].flatten(0, 1),
        extra_counts=options["extra_topk_length"].repeat_interleave(3),
    )
    assert_attention(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), want)


@pytest.mark.parametrize("dim", [576, 512])
def test_prefill(device, dim):
    q, kv = torch.randn(7, 12, dim).bfloat16(), torch.randn(700, 1, dim + 8).bfloat16()[..., :dim]
    indices, sink = some_indices(7, 1, 90, num_slots=800), some_sink(12)
    counts = torch.randint(0, 91, (7,), dtype=torch.int32)
    arguments = (q, kv, indices, 0.1, 512, sink, counts)
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(*arguments)
    cache = so.PagedCache("bf16", kv)
    want = oracle.sparse_attention(q, cache, indices[:, 0], 0.1, batch=None, sink=sink, counts=counts)
    assert_attention(out, lse, want, largest)

    _, largest, lse = flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=True)
    assert_attention(out, lse * math.log(2), want, largest * math.log(2))
    alone, *statistics = flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=False)
    compare.attention(alone, want)
    assert statistics == [None, None]


@pytest.mark.parametrize("rows_each", [1, 2])
@pytest.mark.parametrize("room", [(0, 0), (0, 5), (1, 5)], ids=["contiguous", "padded-heads", "padded-rows"])
def test_decode_fills_out_and_returns_it(device, rows_each, room):
    q, plane = torch.randn(3, rows_each, 4, 512).bfloat16(), padded_cache("fp8_ds_v4", 64)[1]
    indices, memory = some_indices(3, rows_each, 9), q.new_full((3, rows_each + room[0], 4 + room[1], 512), 7)
    out, want = memory[:, :rows_each, :4], decode(flash_mla, q, plane, indices, out=None)
    got = decode(flash_mla, q, plane, indices, out=out)
    assert got[0] is out and out.equal(want[0]) and got[1].equal(want[1])
    assert (memory[:, rows_each:] == 7).all() and (memory[:, :, 4:] == 7).all()

    in_vllm_s_order = (q, plane, None, None, 512, None, None, None, False, True, indices, *[None] * 5)
    assert flash_mla.flash_mla_with_kvcache(*in_vllm_s_order, out.zero_(), False)[0] is out and out.equal(want[0])
    assert flash_mla.flash_mla_with_kvcache(*in_vllm_s_order, None, False)[0].equal(want[0])


def test_prefill_fills_out_and_returns_it(device):
    q, kv, memory = torch.randn(7, 12, 512).bfloat16(), torch.randn(700, 1, 512).bfloat16(), torch.full((9, 12, 512), 7)
    arguments, memory = (q[:, :8], kv, some_indices(7, 1, 90), 0.1), memory.bfloat16()
    out, want = memory[1:8, :8], flash_mla.flash_mla_sparse_fwd(*arguments, out=None)
    got = flash_mla.flash_mla_sparse_fwd(*arguments, out=out)
    assert got[0] is out and all(map(torch.equal, got, want))
    assert (memory[::8] == 7).all() and (memory[:, 8:] == 7).all()
    assert flash_mla.flash_mla_sparse_fwd(*arguments, 512, None, None, out.zero_())[0] is out and out.equal(want[0])


def test_prefill_of_the_first_heads(device):
    q, kv, sink = torch.randn(7, 64, 576).bfloat16(), torch.randn(700, 1, 576).bfloat16(), some_sink(64)
    indices, counts = some_indices(7, 1, 90), torch.randint(0, 91, (7,), dtype=torch.int32)
    out, *statistics = flash_mla.flash_mla_sparse_fwd_small_heads(q, kv, indices, 0.1, 8, sink, counts)
    cache = so.PagedCache("bf16", kv)
    want = oracle.sparse_attention(q[:, :8], cache, indices[:, 0], 0.1, batch=None, sink=sink[:8], counts=counts)
    compare.attention(out, want)
    assert statistics == [None, None]


def test_a_cache_is_read_anew_in_each_call_and_not_kept_alive(device):
    q, indices = torch.zeros(1, 1, 2, 576).bfloat16(), torch.ones(1, 1, 1).int()
    for value in range(3):
        pool = torch.full((2, 3, 4, 1, 576), 9.0).bfloat16()
        for layer in (0, 1, 0):
            pool[:, layer] = value + layer
            assert (decode(flash_mla, q, pool[:, layer], indices)[0] == value + layer).all()
        memory = weakref.ref(pool.untyped_storage())
        del pool
        assert memory() is None


def test_it_compiles_whole():
    q, plane, indices = torch.randn(2, 1, 4, 576).bfloat16(), padded_cache("fp8_ds_mla", 64)[1], some_indices(2, 1, 9)
    compiled = torch.compile(lambda *tensors: decode(flash_mla, *tensors), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, plane, indices), decode(flash_mla, q, plane, indices), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("width", "options", "error", "words"),
    [
        (656, {"indices": None}, NotImplementedError, "dense attention"),
        (288, {"use_legacy": True}, NotImplementedError, "older layout"),
        (352, {}, NotImplementedError, "FP4"),
        (656, {"heads_per_group": 4}, NotImplementedError, "heads_per_group"),
        (656, {"out": torch.zeros(2, 4, 512).bfloat16()}, ValueError, r"out must have shape \[2, 1, 4, 512\]"),
        (656, {"out": torch.zeros(2, 1, 4, 512)}, TypeError, "out must be torch.bfloat16"),
        (528, {"use_legacy": True}, NotImplementedError, "V32_NO_ROPE"),
        (528, {"kv_format": "V41", "use_legacy": True}, NotImplementedError, "V4.1"),
        (656, {"kv_format": "V5"}, ValueError, "kv_format must be"),
        (600, {}, ValueError, "656 bytes"),
        (656, {"causal": True}, ValueError, "causal"),
        (656, {"indices": torch.zeros(2, 8).int()}, ValueError, r"indices must have shape \[2, 1, K\]"),
        (656, {"topk_length": torch.zeros(3).int()}, ValueError, "topk_length"),
        (656, {"extra_topk_length": torch.zeros(2).int()}, ValueError, "extra_k_cache"),
    ],
)
def test_a_refusal_says_why(width, options, error, words):
    q, plane = torch.zeros(2, 1, 4, 576).bfloat16(), torch.zeros(1, 64, 1, width, dtype=torch.uint8)
    with pytest.raises(error, match=words):
        decode(flash_mla, q, plane, **{"indices": torch.zeros(2, 1, 8).int(), **options})


@pytest.mark.parametrize("module", [flash_mla, flash_mla.flash_mla_interface])
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
def test_dense_prefill_imports_but_refuses(module, packing):
    with pytest.raises(NotImplementedError, match=f"dense attention .flash_attn_varlen_{packing}func"):
        getattr(module, f"flash_attn_varlen_{packing}func")()


def test_it_can_stand_under_the_original_s_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    monkeypatch.setattr(flash_mla, "flash_mla_interface", flash_mla.flash_mla_interface)  # the import rebinds it
    monkeypatch.setitem(sys.modules, "flash_mla.flash_mla_interface", None)
    del sys.modules["flash_mla.flash_mla_interface"]
    from flash_mla import fused_norm_rope_attn_rope_cast, has_legacy
    from flash_mla.flash_mla_interface import FlashMLASchedMeta

    assert isinstance(flash_mla.get_mla_metadata()[0], FlashMLASchedMeta) and has_legacy()
    assert not hasattr(flash_mla, "sparse_decode_num_sm_parts")
    for name in ("prefill", "decode", "permute_q_b_proj", "permute_wv_proj"):
        with pytest.raises(NotImplementedError, match=f"attention fused with .*{name}"):
            getattr(fused_norm_rope_attn_rope_cast, name)(q=None)


@pytest.mark.sm90
@pytest.mark.parametrize("format", ["fp8_ds_mla", "fp8_ds_mla_nope", "fp8_ds_v4"])
@pytest.mark.parametrize(("page_size", "heads"), [(2, 64), (53, 128), (64, 64), (69, 64), (576, 128)])
def test_decode_matches_the_original(format, page_size, heads):
    original = pytest.importorskip("flash_mla")
    with torch.device("cuda"):
        cache, plane = padded_cache(format, page_size)
        q, indices = torch.randn(5, 2, heads, cache.dim).bfloat16(), some_indices(5, 2, 256)
        options = second_cache(5, 2, 256, 53)[1] if format == "fp8_ds_v4" else {}
        options.update(attn_sink=some_sink(heads), use_legacy=True, kv_format=KV_FORMATS[format])
    assert_same(*(decode(module, q, plane, indices, **options) for module in (flash_mla, original)))


@pytest.mark.sm90
@pytest.mark.parametrize(("dim", "heads", "base_2"), [(576, 64, None), (512, 128, None), (576, 128, True)])
def test_prefill_matches_the_original(dim, heads, base_2):
    original = pytest.importorskip("flash_mla")
    with torch.device("cuda"):
        q, kv = torch.randn(70, heads, dim).bfloat16(), torch.randn(700, 1, dim).bfloat16()
        counts = torch.randint(0, 257, (70,), dtype=torch.int32)
        arguments = (q, kv, some_indices(70, 1, 256, num_slots=800), 0.05, 512, some_sink(heads), counts, True, base_2)
    assert_same(*(module.flash_mla_sparse_fwd(*arguments) for module in (flash_mla, original)))
