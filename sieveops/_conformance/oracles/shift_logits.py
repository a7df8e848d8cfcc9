"""The oracle of `shift_logits`."""

from torch import Tensor, inf


def shift_logits(logits: Tensor, starts: Tensor, lengths: Tensor, clean: bool) -> None:
    width, before = logits.shape[1], logits.clone()
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        start = min(max(start, 0), width)
        length = min(max(length, 0), width - start)
        if clean:
            logits[row, :length] = -inf
        logits[row, start : start + length] = before[row, :length]
