"""`make test-nemo` installs NeMo AutoModel, whose DeepSeek V4.1 layers are the reference here."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "deepseek_v41_layers.py")))
SIZES = EXAMPLE.Sizes(hidden=64, query_rank=32, heads=2, window=16, k=12, candidate_blocks=3)
REQUESTS, CONTEXT, PAGES = 2, 90, 4
PIECES = (1, 8, 66, 1, 1, 13)  # of each request in turn: steps begin and end inside groups and blocks


def test_the_stack_runs_in_bf16(device):
    with torch.device(device):
        _, hidden = EXAMPLE.generate(70 if device == "cpu" else 700, 2, torch.bfloat16)
    assert hidden.isfinite().all()


def nemo_layers():
    attention = pytest.importorskip("nemo_automodel.components.models.deepseek_v41.attention")
    stack = list(enumerate(EXAMPLE.STACK))
    config = attention.DeepseekV41TextConfig(
        hidden_size=SIZES.hidden,
        q_lora_rank=SIZES.query_rank,
        num_attention_heads=SIZES.heads,
        o_groups=SIZES.output_groups,
        o_lora_rank=SIZES.output_rank,
        sliding_window=SIZES.window,
        index_topk=SIZES.k,
        candidate_topk_blocks=SIZES.candidate_blocks,
        num_hidden_layers=len(stack),
        compress_ratios=[kind.ratio for _, kind in stack],
        kv_source_layer_ids=[index for index, kind in stack if kind.compresses],
        index_source_layer_ids=[index for index, kind in stack if kind.picks],
        candidate_source_layer_id=next(index for index, kind in stack if kind.candidates == "keeps"),
        engram_layer_ids=[],
        num_nextn_predict_layers=0,
        dtype="float32",
    )
    backend = attention.BackendConfig(attn="eager", linear="torch", rms_norm="torch_fp32")
    layers = [attention.DeepseekV41Attention(config, index, backend) for index, _ in stack]
    for parameter in (each for layer in layers for each in layer.parameters()):
        parameter.normal_(*((1, 0.2) if parameter.dim() == 1 else (0, parameter.shape[1] ** -0.5)))
    return layers, attention.DeepseekV41AttentionState()


def run_ours(stack, theirs, hidden):
    """Each layer's output and picks, as `[requests, context, ...]`."""
    layers, positions = [], torch.arange(CONTEXT)
    for kind, reference in zip(stack, theirs, strict=True):
        layers.append(EXAMPLE.Attention(SIZES, kind, reference.rotary_emb(positions), PAGES))
        layers[-1].load_state_dict(reference.state_dict())
    table, seq_lens, steps = torch.randperm(PAGES).view(REQUESTS, -1), torch.zeros(REQUESTS, dtype=torch.int32), []
    for piece in hidden.split(PIECES, 1):
        rows = piece.flatten(0, 1)
        step = EXAMPLE.Step(seq_lens.add_(piece.shape[1]), table, len(rows), picks=rows[:, :0])
        steps.append(
            [each.unflatten(0, piece.shape[:2]) for layer in layers for each in (layer(rows, step), step.picks)]
        )
    joined = [torch.cat(pieces, 1) for pieces in zip(*steps, strict=True)]
    return list(zip(joined[::2], joined[1::2], strict=True))


@torch.no_grad()
def test_each_layer_matches_nemos_through_prefill_and_decode():
    """All get the same input, so that a value which rounds the other way in one layer does not reach the next."""
    torch.manual_seed(0)
    (theirs, state), hidden = nemo_layers(), torch.randn(REQUESTS, CONTEXT, SIZES.hidden)
    ours = run_ours(EXAMPLE.STACK, theirs, hidden)
    for layer, (out, picks) in zip(theirs, ours, strict=True):
        result = layer(hidden, position_ids=torch.arange(CONTEXT)[None], state=state)
        state, errors = result.state, (out - result.hidden_states).norm(dim=2) / result.hidden_states.norm(dim=2)
        if layer.compress_ratio:
            # A query on a tie in FP4 may change its row's picks. A fault would show in both requests.
            same = (picks.sort().values == state.topk_indices.sort().values).all(2)
            assert (~same).sum() <= 1
            errors = errors[same]
        assert errors.median() < 1e-5
        assert errors.max() < 1e-2

    without_candidates = run_ours([kind._replace(candidates="") for kind in EXAMPLE.STACK], theirs, hidden)
    assert (without_candidates[-1][1] != ours[-1][1]).any(2).sum() > CONTEXT
