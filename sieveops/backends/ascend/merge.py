"""`merge_partials` on `npu_attention_update`."""

import torch

from sieveops._data.chunks import runs
from sieveops.backends.ascend import vendor
from sieveops.backends.torch import limits
from sieveops.dispatch import MergePartialsCall

_WITH_LSE = 1
_WEIGHTLESS = -1e4  # its exp is 0, and unlike -inf it gives no NaN when every part is empty


def merge_partials(call: MergePartialsCall) -> None:
    parts, num_rows, heads, dim = call.outs.shape
    for rows in runs(num_rows, limits.fitting((parts + 1) * heads * dim * 6, call.out.device)):
        lses, outs = call.lses[:, rows], call.outs[:, rows]
        empty = ~lses.isfinite()
        peak = lses.masked_fill(empty, -torch.inf).amax(0)
        # The vendor weighs parts against the merged lse, whose rounding error grows with its size; so keep it small.
        lses = (lses - peak).masked_fill_(empty, _WEIGHTLESS)
        outs = (outs if call.sink is None else outs.float()).masked_fill(empty[..., None], 0)
        out, lse = vendor.op(vendor.MERGE)(
            list(lses.reshape(parts, -1).contiguous()), list(outs.reshape(parts, -1, dim).contiguous()), _WITH_LSE
        )
        out, lse = out.view(-1, heads, dim), lse.view(-1, heads)
        if call.sink is not None:
            out.mul_((lse - (call.sink - peak)).sigmoid_().masked_fill_(peak == -torch.inf, 0)[..., None])
        call.out[rows], call.out_lse[rows] = out, lse + peak
