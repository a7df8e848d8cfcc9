"""DeepSeek V4.1's attention layers on its own FP8 and FP4 caches: a prefill, and then some decode steps.

    python examples/deepseek_v41_layers.py [--context N]

The stack has one layer of each kind, with seeded random weights and few heads. Parameters are named as in NeMo
AutoModel's `DeepseekV41Attention`, whose results a test holds these against.
"""

import argparse
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sieveops as so

PAGE_SIZE, DIM, ROPE, INDEX_DIM, EPS = 64, 512, 64, 128, 1e-20


class Sizes(NamedTuple):
    hidden: int = 256
    query_rank: int = 128
    heads: int = 8
    output_groups: int = 2
    output_rank: int = 64
    index_heads: int = 32
    window: int = 128
    k: int = 64
    candidate_blocks: int = 16  # of 8 entries


class Kind(NamedTuple):
    ratio: int  # tokens in a compressed entry; 0 for a layer with only a window
    compresses: bool = False  # it writes the entries and index keys that the next layers read
    picks: bool = False  # otherwise it attends to the last picks
    candidates: str = ""  # it "keeps" the best blocks, or "uses" them


STACK = (Kind(0), Kind(2, True, True), Kind(2), Kind(1, True, True, "keeps"), Kind(1, False, True, "uses"), Kind(1))


@dataclass
class Step:
    """The rows of one forward pass, and what its layers hand on. Every cache uses the same block table."""

    seq_lens: Tensor
    table: Tensor
    num_rows: int
    entries: Any = None
    keys: Any = None
    picks: Any = None
    blocks: Any = None

    def batch(self, ratio: int = 1) -> so.Batch:
        return so.Batch.causal(self.seq_lens, self.table, compress_ratio=ratio)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def norm_of(module: nn.RMSNorm) -> so.Norm:
    return so.Norm(module.weight, eps=EPS)


class Compressor(nn.Module):
    def __init__(self, sizes: Sizes, ratio: int, pages: int) -> None:
        super().__init__()
        self.ratio, self.wkv, self.norm = ratio, linear(sizes.hidden, DIM), nn.RMSNorm(DIM)
        if ratio > 1:
            self.wgate = linear(sizes.hidden, DIM)
            self.pending = so.PagedCache.zeros("fp32", pages, PAGE_SIZE, dim=2 * DIM)  # each token's values and gates

    def forward(self, hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        """For each row, the normalised pool of the `ratio` tokens that end with it."""
        pooled = self.wkv(hidden)
        if self.ratio > 1:
            members = positions[:, None] + torch.arange(1 - self.ratio, 1)
            slots = so.to_slots(members, step.batch(), self.pending)
            so.store(self.pending, pooled, slots[:, -1], rope=self.wgate(hidden))
            pooled = so.pool(*self.pending.planes[0].flatten(0, 1).chunk(2, 1), slots).to(hidden.dtype)
        return so.transform(pooled, norm=norm_of(self.norm))


class Indexer(nn.Module):
    def __init__(self, sizes: Sizes, kind: Kind) -> None:
        super().__init__()
        self.sizes, self.kind = sizes, kind
        self.wq_b = linear(sizes.query_rank, sizes.index_heads * INDEX_DIM)
        self.weights_proj = linear(sizes.hidden, sizes.index_heads)
        if kind.compresses:
            self.wk, self.k_norm = linear(DIM, INDEX_DIM), nn.RMSNorm(INDEX_DIM)

    def forward(self, hidden: Tensor, query_latent: Tensor, rotary: so.Rotary, step: Step) -> None:
        q, scale = self.wq_b(query_latent).unflatten(1, (-1, INDEX_DIM)), (self.sizes.index_heads * INDEX_DIM) ** -0.5
        q, weights = so.quantize_query(q, self.weights_proj(hidden), scale=scale, rotary=rotary, fp4=True)
        scoring = (q, weights, step.keys, step.batch(self.kind.ratio), self.sizes.k)
        if self.kind.candidates == "keeps":
            step.picks, step.blocks = so.indexer_topk(*scoring, top_blocks=self.sizes.candidate_blocks)
        else:
            step.picks = so.indexer_topk(*scoring, within=step.blocks if self.kind.candidates else None)


class Attention(nn.Module):
    """`angles [max_positions, 32]` come from the caller, with any YaRN scaling."""

    def __init__(self, sizes: Sizes, kind: Kind, angles: Tensor, pages: int) -> None:
        super().__init__()
        self.sizes, self.kind, self.table = sizes, kind, torch.cat([angles.cos(), angles.sin()], 1)
        self.wq_a, self.q_norm = linear(sizes.hidden, sizes.query_rank), nn.RMSNorm(sizes.query_rank)
        self.wq_b = linear(sizes.query_rank, sizes.heads * DIM)
        self.wkv, self.kv_norm = linear(sizes.hidden, DIM), nn.RMSNorm(DIM)
        self.wo_a = linear(sizes.heads * DIM // sizes.output_groups, sizes.output_groups * sizes.output_rank)
        self.wo_b = linear(sizes.output_groups * sizes.output_rank, sizes.hidden)
        self.sinks_param = nn.ParameterDict({"weight": torch.randn(sizes.heads)})
        self.window = so.PagedCache.zeros("fp8_ds_v41", pages, PAGE_SIZE)
        if kind.compresses:
            self.compressor = Compressor(sizes, kind.ratio, pages)
            self.entries = so.PagedCache.zeros("fp4_ds_v41", pages, PAGE_SIZE)
            self.keys = so.PagedCache.zeros("fp4_index", pages, PAGE_SIZE)
        if kind.picks:
            self.indexer = Indexer(sizes, kind)

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        batch, compressed = step.batch(), dict[str, Any]()
        lengths = batch.row_lengths(step.num_rows)
        positions = lengths - 1
        rotary, slots = so.Rotary(self.table, positions), so.to_slots(positions[:, None], batch, self.window)[:, 0]
        so.store(self.window, self.wkv(hidden), slots, norm=norm_of(self.kv_norm), rotary=rotary)
        query_latent = so.transform(self.wq_a(hidden), norm=norm_of(self.q_norm))
        if self.kind.compresses:
            self.compress(hidden, positions, step)
        if self.kind.picks:
            self.indexer(hidden, query_latent, rotary, step)
        if ratio := self.kind.ratio:
            compressed = {"extra_cache": step.entries, "extra_indices": step.picks, "extra_batch": step.batch(ratio)}

        q = self.wq_b(query_latent).unflatten(1, (-1, DIM))
        so.transform(q, rotary=rotary, out=q)
        recent, sink = so.window_indices(lengths, self.sizes.window), self.sinks_param["weight"]
        out = so.sparse_attention(q, self.window, recent, DIM**-0.5, batch=batch, sink=sink, **compressed)
        so.transform(out, rotary=so.Rotary(self.table, positions, inverse=True), out=out)
        groups = self.sizes.output_groups
        out = torch.einsum("tgd,grd->tgr", out.view(len(out), groups, -1), self.wo_a.weight.unflatten(0, (groups, -1)))
        return self.wo_b(out.flatten(1))

    def compress(self, hidden: Tensor, positions: Tensor, step: Step) -> None:
        """The token that closes a group writes it. The others do not see their entry yet, so they get slot -1."""
        ratio, latent = self.kind.ratio, self.compressor(hidden, positions, step)
        slots = so.to_slots(positions[:, None] // ratio, step.batch(ratio), self.entries)[:, 0]
        rotary = so.Rotary(self.table, positions + 1 - ratio)
        so.store(self.entries, latent, slots, rotary=rotary)
        so.store(self.keys, self.indexer.wk(latent), slots, norm=norm_of(self.indexer.k_norm), rotary=rotary)
        step.entries, step.keys = self.entries, self.keys


@torch.no_grad()
def generate(context: int, decoded: int, dtype: torch.dtype) -> tuple[list[Attention], Tensor]:
    """Runs `context` random tokens, of which the last `decoded` come one at a time. Returns their hidden states."""
    torch.manual_seed(0)
    sizes, pages, layers = Sizes(), -(-context // PAGE_SIZE), []
    for kind in STACK:
        frequencies = (160000 if kind.ratio else 10000) ** -(torch.arange(0, ROPE, 2) / ROPE)
        layers.append(Attention(sizes, kind, torch.arange(context)[:, None] * frequencies, pages).to(dtype))
    tokens, table = torch.randn(context, sizes.hidden, dtype=dtype), torch.randperm(pages)[None]
    seq_lens, results = torch.zeros(1, dtype=torch.int32), []
    for hidden in tokens.split([context - decoded] + [1] * decoded):
        step = Step(seq_lens.add_(len(hidden)), table, len(hidden))
        for layer in layers:
            hidden = hidden + layer(hidden, step)
        results.append(hidden)
    return layers, torch.cat(results)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=8192 if device == "cuda" else 300, help="tokens")
    context, decoded = parser.parse_args().context, 4
    if context <= decoded:
        parser.error(f"--context must be more than {decoded}, got {context}")

    with torch.device(device):
        layers, hidden = generate(context, decoded, torch.bfloat16)
    print(f"{len(layers)} DeepSeek V4.1 layers on {device}: {context - decoded} tokens prefilled, {decoded} decoded")
    for cache in (layers[1].window, layers[1].entries, layers[1].keys):
        print(f"  {cache.format:10} {cache.planes[0].nbytes // cache.num_slots} bytes an entry")
    print(f"the last hidden state has norm {hidden[-1].float().norm():.2f}")


if __name__ == "__main__":
    main()
