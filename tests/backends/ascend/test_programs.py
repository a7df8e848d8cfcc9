"""What is built on the ops also runs on an NPU, with the PyTorch code between the ops under the rules too."""

import pytest
import torch

import sieveops as so
from sieveops import dcp, speculative
from sieveops._data.key_source import KeySource
from sieveops._dcp.indexer_topk import offer_candidates, pick_candidates
from sieveops._dcp.sparse_attention import Packet, attend_locally
from sieveops.conformance import compare
from tests.backends.ascend import scenes
from tests.backends.ascend.scenes import SCALE, ints
from tests.backends.ascend.simulator.rules import Rules
from tests.dcp.scenes import WHOLE, Scene


def test_context_parallel_decode_with_empty_shards(npu):
    """Two of the first request's three shards hold no token, and few picks leave others with nothing chosen."""
    formats, lengths = so.preferred_formats(npu.device), [1, 0, 150]
    index, kv = Scene.random(formats.index, 128, lengths), Scene.random(formats.kv, 576, lengths)
    shards = [dcp.Shard(rank, 3, 16) for rank in range(3)]

    def held(scene, shard):
        cache, table = scene.held_by(shard)
        return npu.put((cache, so.Batch.causal(ints(lengths), table)))

    indexes, kvs = ([held(scene, shard) for shard in shards] for scene in (index, kv))
    query = npu.put(scenes.index_query(index.held_by(WHOLE)[0], 3))
    q, packet = npu.put(torch.randn(3, 12, 576).bfloat16()), Packet(3, 512, torch.bfloat16)
    with Rules(npu.chip, [cache for cache, _ in indexes + kvs]):
        offers = [offer_candidates(*query, *each, 2, shard) for each, shard in zip(indexes, shards, strict=True)]
        picks = pick_candidates(torch.stack(offers))
        sent = [
            attend_locally(packet, q, None, SCALE, shard, [KeySource(cache, picks, None, batch)])
            for (cache, batch), shard in zip(kvs, shards, strict=True)
        ]
        merged = so.merge_partials(*packet.views(torch.stack(sent)))
    compare.verify(so.indexer_topk, picks, *query, *held(index, WHOLE), 2)
    cache, batch = held(kv, WHOLE)
    compare.verify(so.sparse_attention, merged, q, cache, picks, SCALE, batch=batch, return_lse=True)
    assert {"quantized_indexer", "attention"} <= {launch.op for launch in npu.launches}


def test_context_parallel_picks_keep_global_ends(npu):
    scene, lengths = Scene.random(so.preferred_formats(npu.device).index, 128, [3, 150]), npu.put(ints([3, 150]))
    query, kept = npu.put(scenes.index_query(scene.held_by(WHOLE)[0], 2)), {"keep_first": 5, "keep_last": 21}
    offers = []
    for shard in (dcp.Shard(rank, 3, 4) for rank in range(3)):
        cache, table = npu.put(scene.held_by(shard))
        offers.append(offer_candidates(*query, cache, so.Batch(lengths, table), 32, shard, **kept))
    cache, table = npu.put(scene.held_by(WHOLE))
    picks = pick_candidates(torch.stack(offers))
    compare.verify(so.indexer_topk, picks, *query, cache, so.Batch(lengths, table), 32, **kept)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("format", ["bf16_split", "int8_ascend_mla", "fp8_index_split"])
def test_context_parallel_gather(npu, format, causal):
    cache, table = scenes.paged(format, [70, 5], 16)
    batch = (so.Batch.causal if causal else so.Batch)(ints([70, 5]), table)
    want, _ = dcp.gather(cache, batch, WHOLE, 80, num_rows=2)
    cache, batch = npu.put((cache, batch))
    with Rules(npu.chip, [cache]):
        got, packed_batch = dcp.gather(cache, batch, WHOLE, 80, num_rows=2)
    assert packed_batch.starts.tolist() == [0, 70]
    for planes in zip(got.planes, want.planes, strict=True):
        compare.same_bits(*planes)


def test_speculation(npu):
    probs, drafts, targets = npu.put((torch.tensor([[0.9, 0.8, 0.1]]), ints([[4, 5, 6]]), ints([[4, 9, 6, 7]])))
    with Rules(npu.chip, []):
        lengths = speculative.draft_lengths(probs, p_min=0.5, n_min=2)
        accepted, token = speculative.accept_greedy(drafts, targets, lengths)
    assert (lengths.tolist(), accepted.tolist(), token.tolist()) == ([2], [1], [9])


def test_a_compiled_call_reaches_the_vendors_op(npu):
    arguments, batch = npu.put(scenes.attention())
    compiled = torch.compile(so.sparse_attention, fullgraph=True, backend="aot_eager")
    compare.verify(so.sparse_attention, compiled(*arguments, batch=batch, plain_topk=True), *arguments, batch=batch)
    assert [launch.layout for launch in npu.launches] == ["PA_BSND"]
