"""Every bad argument raises an error that names it, before anything is written, even after a valid call like it."""

import inspect

import numpy as np
import pytest
import torch

import sieveops as so
from sieveops._ops.catalog import OPS

PUBLIC_OPS = [name for name, op in OPS.items() if not op.record.is_internal]
INTS = torch.zeros(4, dtype=torch.int32)
TABLE = torch.zeros(2, 2, dtype=torch.int32)


def spoilings(value):
    if isinstance(value, torch.Tensor):
        yield value.tolist() if value.dtype.itemsize > 1 else "text"
        yield torch.zeros(value.shape, dtype=torch.float64)
        yield torch.zeros(value.shape, dtype=torch.bool)
        yield torch.zeros(value.shape).to_sparse()
    elif isinstance(value, so.PagedCache):
        yield value.planes[0]
        yield so.PagedCache(value.format, value.planes[0].to("meta"))
    elif isinstance(value, so.Batch):
        yield value.lengths
        yield so.Batch(value.lengths.to("meta"))
        yield so.Batch(INTS[:3])
        yield so.Batch.causal(INTS[:3], INTS[:3, None])
    elif type(value) is int:
        yield from (-1, float(value), str(value), None, True, 2**40, torch.tensor(value))
    elif type(value) is float:
        yield from (float("nan"), float("inf"), None, torch.tensor(value))


@pytest.mark.parametrize("name", PUBLIC_OPS)
def test_each_spoiled_argument_is_named(make_calls, name):
    op, arguments = make_calls()[name]
    op(**arguments)
    for key, value in arguments.items():
        for spoiled in spoilings(value):
            with pytest.raises((TypeError, ValueError), match=rf"^{key}\b"):
                op(**arguments | {key: spoiled})


@pytest.mark.parametrize("name", PUBLIC_OPS)
def test_a_wrong_rank_or_device_is_refused(make_calls, name):
    op, arguments = make_calls()[name]
    op(**arguments)
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor) and name != "gather":
            with pytest.raises(ValueError, match=rf"^{key} must have shape"):
                op(**arguments | {key: value[None]})
        if isinstance(value, torch.Tensor) and name not in ("window_indices", "localize"):
            with pytest.raises(ValueError, match=r"must be on .*meta"):
                op(**arguments | {key: value.to("meta")})


@pytest.mark.parametrize("name", [op for op in OPS if "out" in inspect.signature(OPS[op].function).parameters])
def test_out_is_checked_and_may_be_strided(make_calls, name):
    op, arguments = make_calls()[name]

    def first(**extra):
        result = op(**arguments, **extra)
        return result[0] if isinstance(result, tuple) else result

    want = first()
    wide = want.new_zeros((*want.shape[:-1], 2 * want.shape[-1]))
    for out in 2 * (torch.zeros_like(want), wide[..., : want.shape[-1]], wide[..., ::2]):
        assert first(out=out.zero_()) is out
        assert torch.equal(out, want)
    for out in (
        torch.zeros_like(want)[1:],
        torch.zeros_like(want).double(),
        torch.zeros_like(want[:1]).expand_as(want),
    ):
        with pytest.raises((TypeError, ValueError), match=r"^out must"):
            first(out=out)
        assert not out.any()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("store", {"rope": torch.zeros(5, 32)}, "576 or 512 wide.*got 544"),
        ("store", {"slots": INTS}, r"slots must have shape \[5\], got \[4\]"),
        ("indexer_logits", {"q": torch.zeros(4, 32, 64)}, "128 wide.*got 64"),
        ("indexer_logits", {"out_dtype": torch.int32}, "out_dtype must be"),
        ("quantize_query", {"dtype": torch.float8_e5m2}, "dtype must be"),
        ("quantize_query", {"q": torch.zeros(4, 32, 48), "fp4": True}, "multiple of 32, got 48"),
        ("sparse_attention", {"indices": None, "batch": None}, "batch must be a Batch"),
        ("sparse_attention", {"extra_indices": TABLE}, "need an extra_cache"),
        ("sparse_attention", {"value_dim": 577}, "value_dim must be at most 576"),
        ("sparse_attention", {"q_rope": torch.zeros(4, 8, 64)}, "q_rope must be torch.bfloat16"),
        ("topk", {"keep_first": 9, "keep_last": 8}, "at most k, which is 16, got 9 . 8"),
        ("topk", {"keep_last": -1}, "keep_last must be at least 0"),
        ("indexer_topk", {"keep_first": 17}, "at most k"),
        ("indexer_topk", {"top_blocks": True}, "top_blocks must be an int"),
        ("indexer_topk", {"within": TABLE}, r"within must have shape \[4, 2\]"),
        ("indexer_topk", {"within": TABLE.repeat(2, 1), "block_size": 2**30}, "block_size times the width of within"),
        ("indexer_topk", {"top_blocks": 1, "block_size": 0}, "block_size must be at least 1"),
        ("expand_blocks", {"block_size": 2**30}, "block_size times the number of blocks"),
        ("merge_partials", {"outs": []}, "at least one tensor"),
        ("topk", {"backend": ["torch"]}, "backend= must be a backend's name"),
    ],
)
def test_arguments_that_disagree(make_calls, name, changes, message):
    op, arguments = make_calls()[name]
    before = arguments["cache"].planes[0].clone() if "cache" in arguments else None
    with pytest.raises((TypeError, ValueError), match=message):
        op(**arguments | changes)
    assert before is None or torch.equal(arguments["cache"].planes[0], before)


def test_an_input_that_requires_a_gradient_raises_only_under_autograd():
    cache = so.PagedCache.zeros("fp32", 1, 4, dim=8)
    q, indices = torch.ones(2, 1, 8), TABLE
    for name, tensor in (("q", q), ("cache", cache.planes[0])):
        so.sparse_attention(q, cache, indices, 1.0, batch=None)
        tensor.requires_grad_()
        with torch.no_grad():
            assert not so.sparse_attention(q, cache, indices, 1.0, batch=None).requires_grad
        with pytest.raises(RuntimeError, match=f"^{name} requires a gradient"):
            so.sparse_attention(q, cache, indices, 1.0, batch=None)
        tensor.requires_grad_(False)


def test_a_repeated_call_still_converts_its_arguments():
    scores, lengths = torch.arange(12.0).view(2, 6), torch.tensor([2**32 + 1, 3])
    for _ in range(2):
        assert so.topk(scores, np.int64(2)).tolist() == [[4, 5], [4, 5]]
        assert so.topk(scores, 2, lengths=lengths).tolist() == [[4, 5], [1, 2]]
        assert so.topk(scores.T, 1).tolist() == [[1]] * 6


def test_a_batch_that_is_changed_between_calls_is_checked_again(make_calls):
    op, arguments = make_calls()["indexer_logits"]
    assert op(**arguments).shape == (4, 128)
    arguments["batch"].max_length = 7
    assert op(**arguments).shape == (4, 7)
    arguments["batch"].block_table = TABLE[:1].expand(3, 2)
    with pytest.raises(ValueError, match="multiple of 3"):
        op(**arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: so.Batch([1, 2]), "lengths must be a tensor"),
        (lambda: so.Batch(INTS, TABLE, starts=INTS), "starts is for a packed cache"),
        (lambda: so.Batch(INTS, TABLE, cu_seqlens_q=INTS), r"cu_seqlens_q must have shape \[3\]"),
        (lambda: so.Batch(INTS, max_length=-1), "max_length must be at least 0"),
        (lambda: so.Batch.causal(INTS, TABLE), r"seq_lens must have shape \[2\]"),
        (lambda: so.Batch.causal(INTS[:2], TABLE, compress_ratio=0), "compress_ratio"),
        (lambda: so.PagedCache("fp4", TABLE), "format must be one of bf16"),
        (lambda: so.PagedCache(TABLE), "format must be a format's name"),
        (lambda: so.PagedCache("bf16", torch.zeros(1, 4, 8)), "must be torch.bfloat16, got torch.float32"),
        (lambda: so.PagedCache("bf16_split", torch.zeros(1, 4, 512).bfloat16()), "takes 2"),
        (lambda: so.PagedCache("fp8_ds_mla", torch.zeros(1, 4, 576).byte()), "must be 656 wide"),
        (lambda: so.PagedCache("fp8_ds_mla", torch.zeros(1, 4, 656).to(torch.float8_e4m3fnuz)), "fnuz"),
        (lambda: so.PagedCache("fp8_index", torch.zeros(2, 64 * 132).byte()), "pass page_size="),
        (lambda: so.PagedCache("fp8_index", torch.zeros(2, 8, 132).byte()[:, ::2]), "must be contiguous"),
        (lambda: so.PagedCache("fp32", torch.zeros(2, 8, 4), page_size=4), "has pages of 8"),
        (lambda: so.PagedCache("fp32", torch.zeros(2, 8 * 4), page_size=8), "flat by page"),
        (lambda: so.preferred_formats("cuda:99"), "device must be"),
        (lambda: so.PagedCache.zeros("bf16", 1, 4), "dim must be given"),
        (lambda: so.PagedCache.zeros("fp8_index", 1, 4, dim=96), "128 or 64 or 32, got 96"),
    ],
)
def test_bad_caches_and_batches(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
