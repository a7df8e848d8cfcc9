"""`dcp` through the GPU kernels: shards that take turns on one card, and NCCL's collectives on a group of one."""

import pytest
import torch
import torch.distributed as dist

import sieveops as so
from sieveops import dcp
from sieveops._data.key_source import KeySource
from sieveops._dcp.indexer_topk import offer_candidates, pick_candidates
from sieveops._dcp.sparse_attention import Packet, attend_locally
from sieveops.conformance import compare
from tests.dcp.scenes import WHOLE, Scene

pytestmark = pytest.mark.gpu

K, SCALE = 2048, 192**-0.5


def make_step(lengths, rows, heads=128):
    torch.manual_seed(0)
    index = Scene.random("fp8_index", 128, lengths, "cuda", 64)
    latent = Scene.random("fp8_ds_mla", 576, lengths, "cuda", 64)
    query = so.quantize_query(torch.randn(rows, 64, 128, device="cuda"), torch.randn(rows, 64, device="cuda"))
    return index, latent, query, torch.randn(rows, heads, 576, device="cuda").bfloat16()


@pytest.mark.sm90
@pytest.mark.parametrize(("interleave", "repeated"), [(1, False), (64, False), (64, True)])
def test_eight_shards_equal_one_device_at_a_million_tokens(interleave, repeated):
    index, latent, query, q = make_step([2**20, 3, 5000], 6)
    if repeated:  # every score is tied a thousand times, over all ranks
        index.rows[0] = index.rows[0][torch.arange(2**20, device="cuda") % 1001]
    shards = [dcp.Shard(rank, 8, interleave) for rank in range(8)]
    sink, packet = torch.randn(128, device="cuda"), Packet(6, 512, q.dtype)

    def held(scene, shard):
        cache, table = scene.held_by(shard)
        return cache, so.Batch.causal(scene.seq_lens(), table)

    with so.use_backend("cuda_sm90"):
        offers = [offer_candidates(*query, *held(index, shard), K, shard) for shard in shards]
        positions = pick_candidates(torch.stack(offers))
        compare.exact(positions, so.indexer_topk(*query, *held(index, WHOLE), K))
        sent = []
        for shard in shards:
            cache, batch = held(latent, shard)
            sent.append(attend_locally(packet, q, None, SCALE, shard, [KeySource(cache, positions, None, batch)]))
        merged = so.merge_partials(*packet.views(torch.stack(sent)), sink=sink)
    cache, batch = held(latent, WHOLE)
    compare.verify(so.sparse_attention, merged, q, cache, positions, SCALE, batch=batch, sink=sink, return_lse=True)


@pytest.mark.parametrize("shard", [dcp.Shard(2, 3), dcp.Shard(1, 4, 64)], ids=str)
def test_fused_candidates_equal_pytorchs(shard):
    torch.manual_seed(0)
    scene = Scene("fp32", [torch.randint(0, 9, (length, 1), device="cuda").float() for length in (0, 130, 131, 900)])
    cache, table = scene.held_by(shard)
    q = torch.ones(4, 1, 1, device="cuda")
    arguments = (q, q[..., 0], cache, so.Batch.causal(scene.seq_lens(), table), 130, shard)
    compare.exact(offer_candidates(*arguments), offer_candidates(*arguments, backend="torch"))


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", f"file://{tmp_path_factory.mktemp('nccl')}/store", world_size=1, rank=0)
        dcp.verify_group(WHOLE)
        yield
        dist.destroy_process_group()


@pytest.mark.parametrize("layout", ["replicated", "heads"])
def test_a_step_with_nccl_replays_in_a_graph_and_never_synchronises(nccl, layout):
    index, latent, query, q = make_step([9000, 4000], 8, heads=16)
    (index_cache, table), (cache, _) = index.held_by(WHOLE), latent.held_by(WHOLE)
    seq_lens, bounds = index.seq_lens(), torch.tensor([0, 4, 8], dtype=torch.int32, device="cuda")
    batch = so.Batch.causal(seq_lens, table, cu_seqlens_q=bounds)

    def step():
        positions = dcp.indexer_topk(*query, index_cache, batch, K, WHOLE)
        out = dcp.sparse_attention(q, cache, positions, SCALE, batch, WHOLE, q_layout=layout, out_layout=layout)
        return positions, out, dcp.gather(cache, batch, WHOLE, 13000, num_rows=8)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        positions, out, (packed, packed_batch) = step()
    for lengths, rows in (([9000, 4000], [0, 4, 8]), ([257, 3999], [0, 1, 6]), ([1, 0], [0, 1, 1])):
        seq_lens.copy_(torch.tensor(lengths))
        bounds.copy_(torch.tensor(rows))
        graph.replay()
        compare.exact(positions, so.indexer_topk(*query, index_cache, batch, K))
        compare.verify(so.sparse_attention, out, q, cache, positions, SCALE, batch=batch)
        gathered = so.gather(packed, so.to_slots(positions, packed_batch, packed))
        compare.exact(gathered, so.gather(cache, so.to_slots(positions, batch, cache)))
