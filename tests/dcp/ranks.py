"""Runs each scenario on real gloo ranks over loopback: `python -m tests.dcp.ranks FOLDER`.

Each rank writes `{case: traceback or None}` to FOLDER. Groups of 2, 3 and 4 are cut from one world of 4.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sieveops as so
from sieveops import dcp
from sieveops._data.formats import FORMATS
from sieveops.conformance import compare
from tests.dcp.scenes import WHOLE, Scene

WORLD = 4
GROUPS = {2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
INTERLEAVES = (1, 64)
LENGTHS = [0, 1, 2, 65, 130, 333]
HEADS = 12


def batches(scene):
    """Functions from a block table to a batch, with their row counts: decode, uniform and ragged verify, and more."""
    lengths, requests = scene.seq_lens(), len(scene.rows)
    bounds = torch.tensor([0, 0, 1, 3, 19, 22, 27], dtype=torch.int32)
    return [
        (partial(so.Batch.causal, lengths), requests),
        (partial(so.Batch.causal, lengths), 4 * requests),
        (partial(so.Batch.causal, lengths, cu_seqlens_q=bounds), 30),
        (partial(so.Batch.causal, 4 * lengths + 2, compress_ratio=4, max_length=100), 5 * requests),
        (partial(so.Batch, lengths.repeat_interleave(3).long()), 3 * requests),
    ]


def same_picks(scene, shard, group, make_query, **kept):
    (cache, table), (whole, whole_table) = scene.held_by(shard), scene.held_by(WHOLE)
    for make_batch, rows in batches(scene):
        q, weights = make_query(rows)
        got = dcp.indexer_topk(q, weights, cache, make_batch(table), 24, shard, group=group, **kept)
        compare.exact(got, so.indexer_topk(q, weights, whole, make_batch(whole_table), 24, **kept))


def topk_of_random_keys(shard, group):
    scene = Scene.random("fp8_index", 128, LENGTHS)
    same_picks(scene, shard, group, lambda rows: so.quantize_query(torch.randn(rows, 4, 128), torch.randn(rows, 4)))


def topk_of_ties_across_ranks(shard, group):
    scene = Scene("fp32", [(torch.rand(length, 1) < 0.05).float() for length in LENGTHS])
    same_picks(scene, shard, group, lambda rows: (torch.ones(rows, 1, 1), torch.randn(rows, 1).sign()))


def topk_keeps_nan_only_in_short_rows(shard, group):
    scene = Scene.random("fp32", 4, [0, 1, 24, 25, 70, 200])
    for rows in scene.rows:
        rows[torch.rand(len(rows)) < 0.8] = torch.nan
    same_picks(scene, shard, group, lambda rows: (torch.randn(rows, 2, 4), torch.randn(rows, 2)))


def topk_keeps_global_ends(shard, group):
    scene = Scene.random("fp32", 4, LENGTHS)
    for rows in scene.rows:
        rows[torch.rand(len(rows)) < 0.3] = torch.nan
    for first, last in ((5, 11), (0, 24)):
        kept = {"keep_first": first, "keep_last": last}
        same_picks(scene, shard, group, lambda rows: (torch.randn(rows, 2, 4), torch.randn(rows, 2)), **kept)


def attention_in_every_layout(shard, group):
    scene = Scene.random("fp32", 24, LENGTHS)
    (cache, table), (whole, whole_table) = scene.held_by(shard), scene.held_by(WHOLE)
    share = HEADS // shard.world_size
    heads = {"replicated": slice(None), "heads": slice(shard.rank * share, (shard.rank + 1) * share)}
    for index, (make_batch, rows) in enumerate(batches(scene)):
        q_layout, out_layout = list(heads)[index % 2], list(heads)[index // 2 % 2]
        q, sink, positions = torch.randn(rows, HEADS, 24), torch.randn(HEADS), torch.randint(-9, 150, (rows, 50))
        positions[:, 7] = 0
        options = {"value_dim": 15, "return_lse": True, "counts": torch.randint(-1, 60, (rows,)) if index else None}
        want = so.sparse_attention(q, whole, positions, 0.4, batch=make_batch(whole_table), sink=sink, **options)
        latent, rope = q[:, heads[q_layout]].split([16, 8], 2)
        options |= {"q_layout": q_layout, "out_layout": out_layout, "q_rope": rope, "sink": sink[heads[out_layout]]}
        got = dcp.sparse_attention(latent, cache, positions, 0.4, make_batch(table), shard, group=group, **options)
        torch.testing.assert_close(got, tuple(each[:, heads[out_layout]] for each in want))


def dense_and_windowed_drafts(shard, group):
    scene = Scene.random("fp8_ds_mla", 576, LENGTHS)
    (cache, table), (whole, whole_table) = scene.held_by(shard), scene.held_by(WHOLE)
    lengths = scene.seq_lens().repeat_interleave(4)  # every row of a block sees the whole block
    q = torch.randn(len(lengths), 2, 576).bfloat16()
    for positions, counts in ((None, None), (None, lengths // 2), (so.window_indices(lengths, 40), None)):
        got = dcp.sparse_attention(
            q, cache, positions, 0.1, so.Batch(lengths, table), shard, group=group, counts=counts
        )
        batch = so.Batch(lengths, whole_table)
        compare.verify(so.sparse_attention, got, q, whole, positions, 0.1, batch=batch, counts=counts)


def attention_with_an_extra_cache(shard, group):
    main, extra = Scene.random("fp32", 8, [3, 90]), Scene.random("fp32", 8, [200, 0], page_size=4)
    q, window = torch.randn(2, 3, 8), so.window_indices(extra.seq_lens(), 70)

    def arguments(holder):
        (cache, table), (extra_cache, extra_table) = main.held_by(holder), extra.held_by(holder)
        batch, extra_batch = so.Batch(main.seq_lens(), table), so.Batch(extra.seq_lens(), extra_table)
        return {"cache": cache, "batch": batch, "extra_cache": extra_cache, "extra_batch": extra_batch}

    got = dcp.sparse_attention(
        q, positions=None, scale=1.0, shard=shard, group=group, extra_indices=window, **arguments(shard)
    )
    want = so.sparse_attention(q, indices=None, scale=1.0, extra_indices=window, **arguments(WHOLE))
    torch.testing.assert_close(got, want)


def gather_keeps_every_formats_bytes(shard, group):
    for format, spec in FORMATS.items():
        scene = Scene.random(format, spec.dims[0] if spec.dims else 10, [70, 0, 1, 131])
        cache, table = scene.held_by(shard)
        packed, batch = dcp.gather(cache, so.Batch(scene.seq_lens(), table), shard, 210, group=group)
        want = so.PagedCache.zeros(format, 14, 16, dim=cache.dim)
        if format == "fp8":
            want.planes[1].copy_(cache.planes[1])
        so.store(want, torch.cat(scene.rows), torch.arange(202))
        for got_plane, want_plane in zip(packed.planes, want.planes, strict=True):
            compare.same_bits(got_plane, want_plane)
        assert (batch.starts.tolist(), batch.lengths.tolist()) == ([0, 70, 70, 71], [70, 0, 1, 131])


def gathered_rows_see_what_they_saw(shard, group):
    scene = Scene.random("fp32", 4, LENGTHS)
    (cache, table), (whole, whole_table) = scene.held_by(shard), scene.held_by(WHOLE)
    for make_batch, rows in batches(scene):
        positions = torch.arange(340).expand(rows, -1)
        want = so.gather(whole, so.to_slots(positions, make_batch(whole_table), whole))
        for num_rows in (None, rows):
            packed, batch = dcp.gather(cache, make_batch(table), shard, 531, group=group, num_rows=num_rows)
            compare.exact(so.gather(packed, so.to_slots(positions, batch, packed)), want)


def gather_leaves_out_what_does_not_fit(shard, group):
    scene = Scene.random("fp32", 4, [70, 90, 5])
    cache, table = scene.held_by(shard)
    for num_rows in (None, 3):
        batch = so.Batch.causal(scene.seq_lens(), table)
        packed, batch = dcp.gather(cache, batch, shard, 100, group=group, num_rows=num_rows)
        slots = so.to_slots(torch.arange(99).expand(3, -1), batch, packed)
        assert (slots >= 0).sum(1).tolist() == [70, 30, 0]
        compare.exact(so.gather(packed, slots[slots >= 0], dtype=torch.float32), torch.cat(scene.rows)[:100])


def one_token_and_no_rows(shard, group):
    """Most ranks have no page at all."""
    scene = Scene.random("fp32", 8, [1])
    cache, table = scene.held_by(shard)
    batch = so.Batch.causal(scene.seq_lens(), table)
    for rows in (1, 0):
        q = torch.randn(rows, HEADS, 8)
        positions = dcp.indexer_topk(q, q[..., 0], cache, batch, 3, shard, group=group)
        assert positions.tolist() == [[0, -1, -1]] * rows
        out = dcp.sparse_attention(q, cache, positions, 1.0, batch, shard, group=group)
        torch.testing.assert_close(out, scene.rows[0].expand(rows, HEADS, 8))
    packed, packed_batch = dcp.gather(cache, batch, shard, 1, group=group)
    compare.exact(packed.planes[0][0, :1], scene.rows[0])
    assert packed_batch.block_table is None


def disagreement_is_an_error(shard, group):
    cache, table = Scene.random("fp32", 8, [9]).held_by(shard)
    q, batch = torch.randn(1, 5, 8), so.Batch(torch.tensor([9]), table)
    rank, size = shard.rank, shard.world_size
    for wrong in (dcp.Shard((rank + 1) % size, size), dcp.Shard(rank, size + 1)):
        for call in (
            partial(dcp.indexer_topk, q, q[..., 0], cache, batch, 3, wrong),
            partial(dcp.sparse_attention, q, cache, None, 1.0, batch, wrong),
            partial(dcp.gather, cache, batch, wrong, 9),
        ):
            with pytest.raises(ValueError, match=f"this process is rank {rank} of {size}"):
                call(group=group)
    for options, message in (
        ({"top_blocks": 2}, "top_blocks is not served"),
        ({"within": table}, "within is not served"),
        ({"keep_first": 2, "keep_last": 2}, "at most k"),
    ):
        with pytest.raises(ValueError, match=message):
            dcp.indexer_topk(q, q[..., 0], cache, batch, 3, shard, group=group, **options)
    with pytest.raises(ValueError, match=f"multiple of {size} heads, got 5"):
        dcp.sparse_attention(q, cache, None, 1.0, batch, shard, group=group, out_layout="heads")
    with pytest.raises(ValueError, match=r"rank 1 of . holds .*interleave=7"):
        dcp.verify_group(dcp.Shard(rank, size, 7) if rank == 1 else shard, group=group)
    dcp.verify_group(shard, group=group)


SCENARIOS = [
    topk_of_random_keys,
    topk_of_ties_across_ranks,
    topk_keeps_nan_only_in_short_rows,
    topk_keeps_global_ends,
    attention_in_every_layout,
    dense_and_windowed_drafts,
    attention_with_an_extra_cache,
    gather_keeps_every_formats_bytes,
    gathered_rows_see_what_they_saw,
    gather_leaves_out_what_does_not_fit,
    one_token_and_no_rows,
    disagreement_is_an_error,
]
CASES = {
    f"{scenario.__name__}-world{size}-interleave{interleave}": (scenario, size, interleave)
    for scenario in SCENARIOS
    for size in GROUPS
    for interleave in INTERLEAVES
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, WORLD, rank)
    groups = {size: dist.new_group(members, timeout) for size, members in GROUPS.items() if size < WORLD}
    results = {}
    for name, (scenario, size, interleave) in CASES.items():
        results[name] = None
        if rank in GROUPS[size]:
            torch.manual_seed(size)
            try:
                scenario(dcp.Shard(GROUPS[size].index(rank), size, interleave), groups.get(size))
            except (Exception, pytest.fail.Exception):
                results[name] = traceback.format_exc()
                break  # The others may be in a collective that this rank has left.
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    if not any(results.values()):
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), WORLD, start_method="fork")
