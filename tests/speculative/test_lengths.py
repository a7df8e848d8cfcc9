from math import nan

import pytest
import torch

from sieveops.speculative import accept_greedy, draft_lengths

PROBS = torch.tensor([[0.9, 0.8, 0.7, 0.6], [0.9, 0.1, 0.9, 0.9], [0.2, 0.9, 0.9, 0.9], [0.9, 0.5, nan, 0.9]])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [4, 4, 4, 2]),
        ({"p_min": 0.5}, [4, 1, 0, 2]),
        ({"p_min": 0.7}, [3, 1, 0, 1]),
        ({"p_min": 0.5, "n_min": 2}, [4, 0, 0, 2]),
        ({"p_min": 0.5, "n_max": 3}, [3, 1, 0, 2]),
        ({"n_min": 3, "n_max": 2}, [0, 0, 0, 0]),
        ({"n_max": 0}, [0, 0, 0, 0]),
        ({"n_max": 99}, [4, 4, 4, 2]),
    ],
)
def test_draft_lengths(options, want):
    lengths = draft_lengths(PROBS, **options)
    assert (lengths.tolist(), lengths.dtype) == (want, torch.int32)


def test_p_min_is_not_rounded_to_a_16_bit_dtype():
    assert draft_lengths(torch.tensor([[0.5]], dtype=torch.bfloat16), p_min=0.5001).tolist() == [0]


def test_accept_greedy_takes_the_matching_prefix_within_lengths():
    drafts = torch.tensor([[1, 2, 3]] * 6)
    targets = torch.tensor([[1, 2, 3, 4], [1, 9, 3, 4], [9, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4]])
    accepted, following = accept_greedy(drafts.int(), targets, torch.tensor([3, 3, 3, 2, -1, 2**40]))
    assert (accepted.tolist(), accepted.dtype) == ([3, 1, 0, 2, 0, 3], torch.int32)
    assert (following.tolist(), following.dtype) == ([4, 9, 9, 3, 1, 4], torch.int64)


@pytest.mark.parametrize(("requests", "width"), [(0, 3), (2, 0)])
def test_empty_drafts(requests, width):
    lengths = draft_lengths(torch.ones(requests, width))
    drafts, targets = torch.full((requests, width), 5), torch.full((requests, width + 1), 7)
    accepted, following = accept_greedy(drafts, targets, lengths)
    assert (accepted.tolist(), following.tolist()) == ([0] * requests, [7] * requests)


def test_no_value_is_read_on_the_host():
    tokens = torch.empty(4, 6, dtype=torch.int64, device="meta")
    lengths = draft_lengths(torch.empty(4, 5, device="meta"), p_min=0.1, n_min=2, n_max=4)
    assert [result.shape for result in accept_greedy(tokens[:, :5], tokens, lengths)] == [(4,), (4,)]


def test_bad_arguments_are_named():
    tokens = torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"target_tokens must have shape \[2, 4\], got \[2, 3\]"):
        accept_greedy(tokens, tokens, tokens[:, 0])
    with pytest.raises(ValueError, match=r"probs must have shape \[B, n\]"):
        draft_lengths(PROBS[0])
    with pytest.raises(ValueError, match="p_min must be finite"):
        draft_lengths(PROBS, p_min=nan)
    with pytest.raises(ValueError, match="n_max must be at least 0"):
        draft_lengths(PROBS, n_max=-1)
