"""The requests that the tests give an engine, and what must hold of every run."""

import functools
import random

import pytest
import torch

from tests.integrations.vllm.checkpoints import K
from tests.integrations.vllm.settings import ON_GPU

DRAW = functools.partial(random.Random(0).choices, range(256))
LONG = DRAW(k=5 * K + 50)
# The short request decodes while the others are prefilled in chunks. The last finds most of its prompt cached.
ROUNDS = [[DRAW(k=5), LONG, DRAW(k=2 * K + 9)], [LONG[: 5 * K] + DRAW(k=20)]]
NUM_TOKENS = 24 if ON_GPU else 6

# Random weights draft badly, so drafts are accepted by decree. Every row of a verify step then yields a token.
MTP = {
    "method": "mtp",
    "num_speculative_tokens": 2,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [1.0, 0.5],
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def check_run(model, result, exact, speculation=None, **reference):
    check_logprobs(model, result.completions, exact, **reference)
    check_scheduling(result)
    if speculation:
        assert any(3 in step for step in result.serving["steps"]), "no step verified a draft"
        if exact and speculation is MTP:
            check_drafts(model, result.completions)
    (line,) = (each for each in result.start_up["log"] if "serves vLLM: transform" in each)
    print(line)
    if ON_GPU:
        assert len(result.serving["replays"]) > len(result.serving["full_replays"]) > 0
        assert result.start_up["kernels"] and result.serving["kernels"] == []


def errors(model, completion, **reference):
    expected = model.logprobs(completion.prompt + completion.tokens[:-1], **reference)[len(completion.prompt) - 1 :]
    pairs = zip(expected, completion.logprobs, strict=True)
    return torch.tensor([abs(row[token] - value) for row, top in pairs for token, value in top.items()])


def check_logprobs(model, completions, exact, **reference):
    for completion in completions:
        error, control = errors(model, completion, **reference), errors(model, completion, dense=True, **reference)
        print(f"{len(completion.prompt)}: mean {error.mean():.1e}, max {error.max():.1e}; dense {control.mean():.1e}")
        assert len(completion.tokens) == NUM_TOKENS
        if exact:
            assert error.max() < 1e-4
        if len(completion.prompt) > K:
            # Rounding changes a few of the picks that lie at the cut.
            assert control.mean() > max(2 * error.mean(), 0.05)
        else:
            assert error.mean() < 0.05


def check_drafts(model, completions):
    """A request's second token is its first draft, which is always accepted."""
    for completion in completions:
        assert model.first_draft_logprobs(completion.prompt + completion.tokens[:1]).argmax() == completion.tokens[1]


def check_scheduling(result):
    steps = [[rows for rows in step if rows] for step in result.serving["steps"]]
    assert any(min(step) <= 3 and max(step) > K for step in steps), "no step mixed decode with a chunk of prefill"
    assert max(map(sum, steps)) < len(LONG)
    assert result.completions[-1].cached >= 4 * K
