import pytest
import torch

import sieveops as so
from sieveops import dcp

TOP = 2**31 - 1


@pytest.mark.parametrize(("world_size", "interleave"), [(1, 1), (3, 1), (4, 64), (5, 3)])
def test_the_arithmetic_equals_counting(world_size, interleave):
    positions = torch.arange(-3, 600)
    for rank in range(world_size):
        shard = dcp.Shard(rank, world_size, interleave)
        owned = [p for p in range(600) if p // interleave % world_size == rank]
        counts = [sum(p < length for p in owned) for length in positions.tolist()]
        assert shard.local_lengths(positions).tolist() == counts
        assert [shard.local_length(length) for length in range(600)] == counts[3:]
        assert shard.to_local(positions).tolist() == [owned.index(p) if p in owned else -1 for p in positions.tolist()]
        assert shard.to_global(torch.arange(-2, len(owned))).tolist() == [-1, -1, *owned]
        local, count = shard.localize(positions.flip(0)[None])
        assert local[0].tolist() == [*reversed(range(len(owned))), *[-1] * (603 - len(owned))]
        assert count.tolist() == [len(owned)]


def test_huge_values_do_not_wrap():
    shard = dcp.Shard(0, 2)
    assert shard.local_lengths(torch.tensor([TOP, 2**40, -(2**40)])).tolist() == [2**30, 2**30, 0]
    assert shard.to_global(torch.tensor([2**30 - 1, 2**30, 2**32])).tolist() == [TOP - 1, -1, -1]
    assert shard.to_local(torch.tensor([TOP - 1, 2**32, -(2**32)])).tolist() == [2**30 - 1, -1, -1]
    assert dcp.Shard(0, 1).to_local(torch.tensor([2**32])).tolist() == [-1]


def test_each_verify_row_is_localised_from_its_own_length():
    table = torch.zeros(1, 1, dtype=torch.int32)
    batch = so.Batch.causal(torch.tensor([10]), table, cu_seqlens_q=torch.tensor([0, 4]), max_length=100)
    local = dcp.Shard(1, 3).local_batch(batch, 5)
    assert (local.lengths.tolist(), local.max_length) == ([2, 3, 3, 3, 0], 33)
    assert local.block_table is table


def test_sizing_charges_a_replicated_draft_for_every_rank():
    target = [dcp.CacheSpec("fp8_ds_mla", 61), dcp.CacheSpec("fp8_index", 61)]
    assert dcp.bytes_per_token(target, 8) == 61 * 788
    assert dcp.bytes_per_token([*target, dcp.CacheSpec("bf16", 5, dim=576)], 8) == 61 * 788 + 5 * 1152
    assert dcp.bytes_per_token([dcp.CacheSpec("bf16", 5, dim=576, replicated=True)], 8) == 8 * 5 * 1152
    assert dcp.bytes_per_token([dcp.CacheSpec("fp8_ds_v4", 3, compress_ratio=128)], 2) == 14


def step(q, cache, batch, shard):
    positions = dcp.indexer_topk(q, q[..., 0], cache, batch, 5, shard)
    return dcp.sparse_attention(q, cache, positions, 0.5, batch, shard, q_layout="heads", out_layout="heads")


def small_call(device="cpu"):
    cache = so.PagedCache("fp32", torch.randn(4, 4, 8, device=device))
    batch = so.Batch.causal(torch.tensor([7, 3], device=device), torch.tensor([[2, 0], [1, 3]], device=device))
    return torch.randn(4, 2, 8, device=device), cache, batch


def test_one_rank_needs_no_process_group_and_compiles_whole():
    q, cache, batch = small_call()
    want = so.sparse_attention(q, cache, so.indexer_topk(q, q[..., 0], cache, batch, 5), 0.5, batch=batch)
    torch.testing.assert_close(step(q, cache, batch, dcp.Shard(0, 1)), want)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, cache, batch, dcp.Shard(0, 1)), want)


def test_no_value_is_read_on_the_host():
    q, cache, batch = small_call("meta")
    assert step(q, cache, batch, dcp.Shard(0, 1)).shape == q.shape
    assert dcp.gather(cache, batch, dcp.Shard(0, 1), 10, num_rows=4)[0].num_slots == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *_: dcp.Shard(2, 2), ValueError, "rank must be at most 1, got 2"),
        (lambda *_: dcp.Shard(0, 2, 0), ValueError, "interleave must be at least 1"),
        (lambda *_: dcp.Shard(0, 2).to_local([1]), TypeError, "positions must be a tensor"),
        (lambda *_: dcp.CacheSpec("bf16"), ValueError, "dim must be given"),
        (lambda *_: dcp.bytes_per_token(["bf16"], 2), TypeError, r"caches\[0\] must be a dcp.CacheSpec"),
        (lambda *call: step(*call, dcp.Shard(0, 2)), ValueError, "there is no process group"),
        (lambda *call: step(*call, (0, 1)), TypeError, "shard must be a dcp.Shard"),
        (
            lambda q, cache, batch: dcp.sparse_attention(q, cache, None, 1.0, batch, dcp.Shard(0, 1), q_layout="rows"),
            ValueError,
            "q_layout must be 'replicated' or 'heads', got 'rows'",
        ),
        (
            lambda q, cache, batch: dcp.sparse_attention(
                q, cache, batch.block_table.view(4, 1), 1.0, None, dcp.Shard(0, 1)
            ),
            TypeError,
            "batch must be a Batch",
        ),
        (
            lambda _, cache, batch: dcp.gather(
                cache, so.Batch(batch.lengths, starts=batch.lengths), dcp.Shard(0, 1), 9
            ),
            ValueError,
            "needs a block table",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*small_call())
