"""Speculative decoding over sharded caches, checked against plain greedy decoding.

    torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/speculative_decode.py --interleave 4

The model is small, seeded and untrained. Its draft starts from the target's own bigram table, so it is right some of
the time. It runs on the CPU over gloo, or with `--device cuda` on one GPU a rank over NCCL.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad, rms_norm

import sieveops as so
from sieveops import dcp, speculative

VOCABULARY, WIDTH, HEADS, DIM, INDEX_DIM, K, PAGE = 96, 48, 4, 32, 16, 12, 8
PROMPT_LENGTHS = (2, 19, 41)
BLOCK = 4  # draft tokens a step
DRAFT_WINDOWS = (16, None)  # one windowed layer and one dense
NEW_TOKENS = 32
CAPACITY = max(PROMPT_LENGTHS) + (NEW_TOKENS + 1) * (BLOCK + 1)


class Memory:
    """One decoding run's caches: whole, or this rank's shard of them."""

    def __init__(self, shard: dcp.Shard | None) -> None:
        self.shard = shard
        pages = -(-(shard.local_length(CAPACITY) if shard else CAPACITY) // PAGE)
        self.table = torch.arange(len(PROMPT_LENGTHS) * pages, dtype=torch.int32).view(len(PROMPT_LENGTHS), pages)
        self._caches: dict[object, so.PagedCache] = {}

    def store(self, name: object, rows: Tensor, positions: Tensor, batch: so.Batch) -> so.PagedCache:
        """Writes each row at its position. Padding rows and other ranks' positions get slot -1 and are skipped."""
        if name not in self._caches:
            self._caches[name] = so.PagedCache.zeros("fp32", self.table.numel(), PAGE, dim=rows.shape[1])
        cache = self._caches[name]
        if self.shard:
            positions, batch = self.shard.to_local(positions), self.shard.local_batch(batch, len(rows))
        so.store(cache, rows, so.to_slots(positions[:, None], batch, cache)[:, 0])
        return cache

    def pick(self, q: Tensor, weights: Tensor, cache: so.PagedCache, batch: so.Batch) -> Tensor:
        if self.shard:
            return dcp.indexer_topk(q, weights, cache, batch, K, self.shard)
        return so.indexer_topk(q, weights, cache, batch, K)

    def attend(self, q: Tensor, cache: so.PagedCache, positions: Tensor | None, batch: so.Batch) -> Tensor:
        if self.shard:
            return dcp.sparse_attention(q, cache, positions, DIM**-0.5, batch, self.shard)
        return so.sparse_attention(q, cache, positions, DIM**-0.5, batch=batch)


def matrix(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) / rows**0.5


class Layer:
    """Absorbed MLA with an indexer, and no feed-forward part."""

    def __init__(self, gain: float) -> None:
        self.query, self.latent = matrix(WIDTH, HEADS * DIM), matrix(WIDTH, DIM)
        self.output = matrix(HEADS * DIM, WIDTH) * gain
        self.index_query, self.index_key = matrix(WIDTH, HEADS * INDEX_DIM), matrix(WIDTH, INDEX_DIM)
        self.index_weights = matrix(WIDTH, HEADS)

    def pick(self, memory: Memory, hidden: Tensor, positions: Tensor, batch: so.Batch) -> Tensor:
        cache = memory.store((self, "index"), hidden @ self.index_key, positions, batch)
        q = (hidden @ self.index_query).view(-1, HEADS, INDEX_DIM)
        return memory.pick(q, hidden @ self.index_weights, cache, batch)

    def store(self, memory: Memory, hidden: Tensor, positions: Tensor, batch: so.Batch) -> so.PagedCache:
        return memory.store(self, hidden @ self.latent, positions, batch)

    def attend(
        self, memory: Memory, hidden: Tensor, positions: Tensor, picks: Tensor | None, batch: so.Batch
    ) -> Tensor:
        cache = self.store(memory, hidden, positions, batch)
        out = memory.attend((hidden @ self.query).view(-1, HEADS, DIM), cache, picks, batch)
        return rms_norm(hidden + out.flatten(1) @ self.output, [WIDTH])


class Model:
    def __init__(self) -> None:
        self.embedding, self.head = torch.randn(VOCABULARY, WIDTH), matrix(WIDTH, VOCABULARY)
        self.layers = [Layer(gain=0.5) for _ in range(2)]
        self.draft_layers = [Layer(gain=0.1) for _ in DRAFT_WINDOWS]
        self.bigram = (self.embedding @ self.head).argmax(1)

    def target(self, memory: Memory, tokens: Tensor, ends: Tensor, new: Tensor, num_rows: int) -> Tensor:
        """The greedy choices `[B, columns]` after each of the `new [B]` tokens that come before `ends [B]`."""
        bounds = pad(new.cumsum(0), (1, 0))
        batch = so.Batch.causal(ends, memory.table, cu_seqlens_q=bounds)
        positions = batch.row_lengths(num_rows) - 1  # -1 for padding rows
        hidden = self.embedding[tokens[batch.row_requests(num_rows), positions]]
        for layer in self.layers:
            hidden = layer.attend(memory, hidden, positions, layer.pick(memory, hidden, positions, batch), batch)
        for layer in self.draft_layers:  # the draft's context is injected from the target's states
            layer.store(memory, hidden, positions, batch)
        rows = bounds[:-1, None] + torch.arange(num_rows // len(new))
        return (hidden @ self.head).argmax(1)[rows.clamp(max=num_rows - 1)]

    def draft(self, memory: Memory, last_tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A block of tokens for each request and their probabilities, both `[B, BLOCK]`, in one pass."""
        guesses = [last_tokens]
        while len(guesses) < BLOCK:
            guesses.append(self.bigram[guesses[-1]])
        hidden = self.embedding[torch.stack(guesses, 1).flatten()]
        positions = (lengths[:, None] - 1 + torch.arange(BLOCK)).flatten()
        batch = so.Batch((lengths - 1 + BLOCK).repeat_interleave(BLOCK), memory.table)  # each row sees its whole block
        for layer, window in zip(self.draft_layers, DRAFT_WINDOWS, strict=True):
            picks = None if window is None else so.window_indices(batch.lengths, window)
            hidden = layer.attend(memory, hidden, positions, picks, batch)
        probs, drafts = (4 * hidden @ self.head).softmax(1).view(-1, BLOCK, VOCABULARY).max(2)
        return drafts, probs


def decode(model: Model, prompts: Tensor, shard: dcp.Shard | None, speculate: bool) -> tuple[Tensor, str]:
    """The new tokens `[B, NEW_TOKENS]`, and a summary. Only the loop's condition reads a value back to the host."""
    memory, tokens, prompt_lengths = Memory(shard), prompts.clone(), torch.tensor(PROMPT_LENGTHS)
    requests, block = len(PROMPT_LENGTHS), BLOCK if speculate else 0
    model.target(memory, tokens, prompt_lengths - 1, prompt_lengths - 1, sum(PROMPT_LENGTHS))
    lengths = prompt_lengths.clone()  # each request's last token is not cached yet
    steps, drafted_total, accepted_total = 0, torch.tensor(0), torch.tensor(0)
    while (lengths - prompt_lengths).min() < NEW_TOKENS:
        drafts, drafted = tokens[:, :0], torch.zeros_like(lengths)
        if speculate:
            drafts, probs = model.draft(memory, tokens.gather(1, lengths[:, None] - 1)[:, 0], lengths)
            drafted = speculative.draft_lengths(probs, p_min=0.35)
            tokens.scatter_(1, lengths[:, None] + torch.arange(BLOCK), drafts)
        choices = model.target(memory, tokens, lengths + drafted, drafted + 1, requests * (block + 1))
        accepted, next_tokens = speculative.accept_greedy(drafts, choices, drafted)
        tokens.scatter_(1, (lengths + accepted)[:, None], next_tokens[:, None])
        lengths += accepted + 1  # rejected tokens stay in the caches, unseen, until they are overwritten
        steps, drafted_total, accepted_total = steps + 1, drafted_total + drafted.sum(), accepted_total + accepted.sum()
    summary = f"{steps} steps, {accepted_total} draft tokens accepted, {drafted_total - accepted_total} rejected"
    return tokens.gather(1, prompt_lengths[:, None] + torch.arange(NEW_TOKENS)), summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--interleave", type=int, default=1, help="adjacent tokens on one rank")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.set_default_device(args.device)
    shard = dcp.Shard(0, 1, args.interleave)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        shard = dcp.Shard(dist.get_rank(), dist.get_world_size(), args.interleave)
    dcp.verify_group(shard)

    torch.manual_seed(0)
    model, prompts = Model(), torch.randint(VOCABULARY, (len(PROMPT_LENGTHS), CAPACITY))
    runs = {
        "greedy": decode(model, prompts, None, speculate=False),
        "speculative": decode(model, prompts, None, speculate=True),
        f"speculative, sharded by {shard.world_size}": decode(model, prompts, shard, speculate=True),
    }
    if dist.is_initialized():
        dist.destroy_process_group()
    for name, (tokens, summary) in runs.items():
        if not torch.equal(tokens, runs["greedy"][0]):
            raise SystemExit(f"rank {shard.rank}: the run {name!r} differs from greedy decoding")
        if shard.rank == 0:
            print(f"{name}: {summary}")
    if shard.rank == 0:
        print(f"All runs emit the same tokens. The first request's: {runs['greedy'][0][0].tolist()}")


if __name__ == "__main__":
    main()
