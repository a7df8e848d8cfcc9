"""A sieveops backend in one file: `topk` on the CPU, by a stable sort."""

import torch
from torch.nn.functional import pad

from sieveops.dispatch import Backend, Combination, Support, TopkCall, hookimpl


class Example(Backend):
    name = "example"
    features = frozenset({"lengths", "return_scores"})  # without "column_starts", so dispatch declines such calls
    verification = "passes `sieveops conformance` on a CPU"

    def supports_combination(self, combination: Combination) -> Support:
        if combination.hardware.device_type != "cpu":
            return Support.no(f"needs a CPU, got {combination.hardware.name}")
        return Support.yes(priority=50)

    def topk(self, call: TopkCall) -> None:
        # k more columns of -inf give even the shortest row k candidates.
        scores = pad(call.scores.float(), (0, call.k), value=-torch.inf)
        width = scores.shape[1]
        is_hidden = scores.isnan()
        if call.lengths is not None:
            is_hidden |= torch.arange(width) >= call.lengths[:, None]
        ranked = scores.masked_fill(is_hidden, -torch.inf).sort(dim=1, descending=True, stable=True)
        best_scores, best = ranked.values[:, : call.k], ranked.indices[:, : call.k]
        positions, order = best.where(best_scores > -torch.inf, width).sort(dim=1)
        call.out.copy_(positions.where(positions < width, -1))
        if call.out_scores is not None:
            call.out_scores.copy_(best_scores.gather(1, order))


@hookimpl
def sieveops_backends() -> list[Backend]:
    return [Example()]
