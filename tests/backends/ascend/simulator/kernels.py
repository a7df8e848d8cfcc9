"""A strict model of the vendor's kernels on CPU tensors.

It refuses whatever their documentation forbids and reproduces each known defect. Its limits are written out here, not
imported from the backend, so that a wrong entry in the backend's table is caught.
"""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
HALVES = (torch.float16, torch.bfloat16)
POWERS_OF_TWO = {1 << bit for bit in range(8)}
UNINITIALISED_INDEX = 7


class Refused(RuntimeError):
    """The call is outside the vendor's contract."""


class Launch(NamedTuple):
    op: str
    layout: str = ""
    mode: int | None = None
    busy_requests: int = 0


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(rule)


def _dense(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            require(tensor.numel(), "an empty tensor")
            require(tensor.is_contiguous(), "a strided tensor, which the vendor would copy")


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """In float64, which the host's setting for fp32 products does not reach."""
    return (left.double() @ right.double()).float()


class _Requests:
    """Checks a call's lengths and table, and gives each query row its request and visible length."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        layouts: tuple[str, str],
        query_lengths: Tensor,
        key_lengths: Tensor,
        table: Tensor | None,
        mode: int,
    ) -> None:
        require(layouts[0] in ("TND", "BSND") and layouts[1] in ("PA_BSND", layouts[0]), f"layouts {layouts}")
        require(mode in (0, 3), "sparse_mode must be 0 or 3")
        require((table is not None) == (layouts[1] == "PA_BSND"), "a block table goes with a paged cache")
        require((query.dim(), key.dim()) == tuple(len(each.split("_")[-1]) for each in layouts), "ranks")
        require(key.shape[-2] == 1, "one KV head")
        _dense(query_lengths, key_lengths, table)
        require(query_lengths.dtype == key_lengths.dtype == torch.int32, "lengths must be int32")
        require(query_lengths.dim() == 1 and query_lengths.shape == key_lengths.shape, "lengths must be [B]")
        counts, lengths = query_lengths.long(), key_lengths.long()
        if layouts[0] == "TND":
            counts = counts.diff(prepend=counts.new_zeros(1))
            require((counts >= 0).all() and counts.sum() == len(query), "query lengths must rise to T")
        else:
            require(len(counts) == len(query) and (counts == query.shape[1]).all(), "every BSND row must be used")

        self.table, self.page_size, self.num_keys = table, key.shape[1], key.numel() // key.shape[-1]
        if table is not None:
            require(self.page_size % 16 == 0 and self.page_size <= 1024, f"page size {self.page_size}")
            require(table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(counts), "table shape")
            require((lengths <= table.shape[1] * self.page_size).all(), "a length past the block table")
            used = table[torch.arange(table.shape[1]) * self.page_size < lengths[:, None]]
            require(((used >= 0) & (used < len(key))).all(), "a page outside the cache")
        elif layouts[1] == "TND":
            require(lengths[-1] <= len(key), "a length past the keys")
            ends, lengths = lengths, lengths.diff(prepend=lengths.new_zeros(1))
            self.firsts = ends - lengths
        else:
            require(len(key) == len(counts) and (lengths <= key.shape[1]).all(), "a length past the keys")
            self.firsts = torch.arange(len(counts)) * key.shape[1]
        require((lengths >= 0).all(), "a negative length")

        self.counts, self.of_row = counts, torch.repeat_interleave(counts)
        rows_after = counts.cumsum(0)[self.of_row] - 1 - torch.arange(len(self.of_row))
        self.visible = (lengths[self.of_row] - (rows_after if mode == 3 else 0)).clamp(min=0)
        self.launch = (layouts[1], mode, int((counts > 0).sum()))

    def slots(self, requests: Tensor, positions: Tensor, read: Tensor) -> Tensor:
        positions = positions.where(read, 0)
        if self.table is None:
            slots = self.firsts[requests] + positions
        else:
            require((positions < self.table.shape[1] * self.page_size).all(), "a read past the block table")
            slots = self.table[requests, positions // self.page_size] * self.page_size + positions % self.page_size
        slots = slots.where(read, 0)
        require(((slots >= 0) & (slots < self.num_keys)).all(), "a read outside the cache")
        return slots


class Kernels:
    """One method per op, with the arguments of its schema. `launches` records the calls."""

    def __init__(self, chip: str, cann: str) -> None:
        self.chip, self.is_a5, self.cann = chip, chip == "a5", tuple(map(int, cann.split(".")[:2]))
        self.launches: list[Launch] = []

    def npu_sparse_flash_attention(
        self, query, key, value, sparse_indices, query_rope, key_rope, return_softmax_lse, sinks=None, **common
    ):
        heads = query.shape[-2]
        require(query_rope is not None and key_rope is not None, "the rope is required")
        _dense(query_rope, key_rope, sinks)
        require(query.dtype in HALVES and query.dtype == key.dtype == query_rope.dtype == key_rope.dtype, "dtypes")
        require(query.shape[-1] == key.shape[-1] == 512, "the latent must be 512 wide")
        require(query_rope.shape == (*query.shape[:-1], 64) and key_rope.shape == (*key.shape[:-1], 64), "rope shapes")
        require(1 <= heads <= 128 if self.is_a5 else heads in POWERS_OF_TWO, f"{heads} heads")
        require(not (return_softmax_lse and common["layout_kv"] == "PA_BSND"), "statistics on a paged cache")
        if sinks is not None:
            require(self.is_a5, "sinks on A2 or A3")
            require(sinks.dtype == torch.float32 and sinks.shape == (heads,) and sinks.isfinite().all(), "sinks")

        def read(slots):
            return torch.cat((key.view(-1, 512)[slots], key_rope.view(-1, 64)[slots]), -1)

        whole = torch.cat((query, query_rope), -1)
        out, peak, total = self._attend("attention", whole, key, value, read, sparse_indices, sinks, **common)
        if not return_softmax_lse:
            return out, torch.empty(0), torch.empty(0)
        return out, *(each.view(query.shape[:-1]).unsqueeze(-3) for each in (peak, total))

    def npu_kv_quant_sparse_flash_attention(
        self,
        query,
        key,
        value,
        sparse_indices,
        key_quant_mode,
        value_quant_mode,
        quant_scale_repo_mode,
        tile_size,
        rope_head_dim,
        key_dequant_scale,
        value_dequant_scale,
        **common,
    ):
        heads = query.shape[-2]
        modes = (key_quant_mode, value_quant_mode, quant_scale_repo_mode, tile_size, rope_head_dim)
        require(modes == (2, 2, 1, 128, 64) and key_dequant_scale is None and value_dequant_scale is None, "modes")
        require(query.dtype in HALVES and query.shape[-1] == 576 and key.shape[-1] == 656, "widths")
        require(key.dtype == torch.int8 or (self.is_a5 and key.dtype == E4M3), f"a {key.dtype} cache")
        require(heads in POWERS_OF_TWO or (self.is_a5 and heads == 48), f"{heads} heads")
        require(common["layout_kv"] == "PA_BSND", "the quantised cache must be paged")

        def read(slots):
            rows = key.view(torch.uint8).view(-1, 656)[slots]
            scales = rows[..., 640:].view(torch.float32).repeat_interleave(128, -1)
            latent = (rows[..., :512].view(key.dtype).float() * scales).to(query.dtype)
            return torch.cat((latent, rows[..., 512:640].view(query.dtype)), -1)

        return self._attend("quantized_attention", query, key, value, read, sparse_indices, None, **common)[0]

    def _attend(
        self,
        name,
        query,
        key,
        value,
        read,
        indices,
        sinks,
        *,
        scale_value,
        block_table,
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        layout_query,
        layout_kv,
        sparse_block_size,
        sparse_mode,
        attention_mode,
    ):
        _dense(query, key, indices)
        require(attention_mode == 2 and sparse_block_size == 1, "attention_mode must be 2, over single tokens")
        require(value.data_ptr() == key.data_ptr() and value.shape == key.shape, "key and value must be one tensor")
        require(indices.dtype == torch.int32 and indices.shape[:-1] == (*query.shape[:-2], 1), "indices")
        lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
        requests = _Requests(query, key, (layout_query, layout_kv), *lengths, block_table, sparse_mode)
        self.launches.append(Launch(name, *requests.launch))
        flat = query.flatten(0, -3)
        indices = indices.view(len(flat), -1).long()
        step = max((1 << 13) // indices.shape[1], 1)
        parts = [
            self._attend_rows(slice(first, first + step), flat, indices, requests, read, scale_value, sinks)
            for first in range(0, len(flat), step)
        ]
        out, peak, total = (torch.cat(each) for each in zip(*parts, strict=True))
        return out.view(*query.shape[:-1], 512), peak, total

    def _attend_rows(self, rows, query, indices, requests, read, scale, sinks):
        query, indices, visible = query[rows], indices[rows], requests.visible[rows, None]
        in_softmax = torch.arange(indices.shape[1]) < visible
        if not self.is_a5:
            # The first -1 ends the row. A5 goes on: it reads past the length, and padding scores as a key of zeros.
            in_softmax &= ((indices < 0).cumsum(1) == 0) & (indices < visible)
        columns = max(int(in_softmax.any(0).cumsum(0).argmax()) + 1, 1)
        indices, in_softmax = indices[:, :columns], in_softmax[:, :columns]
        real = in_softmax & (indices >= 0)
        keys = (
            read(requests.slots(requests.of_row[rows, None], indices, real)).masked_fill_(~real[..., None], 0).float()
        )
        scores = (_matmul(query, keys.mT) * scale).masked_fill_(~in_softmax[:, None], -torch.inf)
        peak = scores.amax(2)
        shares = (scores - peak[..., None]).exp_()
        total = shares.sum(2)
        divisor = total if sinks is None else total + (sinks - peak).exp()
        out = (_matmul(shares.to(query.dtype), keys[..., :512]) / divisor[..., None]).to(query.dtype)

        skipped = ~real.any(1)
        if self.is_a5:
            out[skipped], peak[skipped], total[skipped] = torch.nan, torch.nan, torch.nan
        else:
            out[skipped], peak[skipped] = 0, 0
            total[skipped] = 512.0 * (visible[skipped] > 0)
        return out, peak, total

    def npu_lightning_indexer(self, query, key, weights, return_value, sparse_count, **common):
        require(query.dtype in HALVES and key.dtype == query.dtype, "dtypes")
        takes_fp32 = not self.is_a5 and self.cann >= (9, 0)
        require(weights.dtype == query.dtype or (weights.dtype == torch.float32 and takes_fp32), "weights' dtype")
        require(1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), f"sparse_count {sparse_count}")
        require(not return_value, "values on a paged cache")
        _dense(weights)
        return self._rank("indexer", query, key, weights.float(), None, sparse_count, **common), query.new_empty(0)

    def npu_quant_lightning_indexer(
        self,
        query,
        key,
        weights,
        query_dequant_scale,
        key_dequant_scale,
        query_quant_mode,
        key_quant_mode,
        sparse_count,
        **common,
    ):
        dtypes = tuple(each.dtype for each in (query, key, weights, query_dequant_scale, key_dequant_scale))
        is_int8 = dtypes == (torch.int8, torch.int8, torch.float16, torch.float16, torch.float16)
        is_fp8 = dtypes == (E4M3, E4M3, torch.bfloat16, torch.float32, torch.float32)
        require(is_int8 or (is_fp8 and self.is_a5), f"dtypes {dtypes}")
        require(query_quant_mode == key_quant_mode == 0 and 1 <= sparse_count <= 2048, "modes or sparse_count")
        require(query_dequant_scale.shape == weights.shape and key_dequant_scale.shape == key.shape[:-1], "scales")
        _dense(weights, query_dequant_scale, key_dequant_scale)
        product = weights * query_dequant_scale
        require(not product.half().isinf().any(), "weights times the query's scale overflow fp16")
        return self._rank("quantized_indexer", query, key, product.float(), key_dequant_scale, sparse_count, **common)

    def _rank(
        self,
        name,
        query,
        key,
        weights,
        key_scales,
        k,
        *,
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        block_table,
        layout_query,
        layout_key,
        sparse_mode,
    ):
        heads = query.shape[1]
        _dense(query, key)
        require((layout_query, layout_key) == ("TND", "PA_BSND"), "only paged keys are modelled")
        require(query.shape[2] == key.shape[3] == 128 and weights.shape == query.shape[:2], "shapes")
        takes_fewer = self.cann >= ((9, 0) if key_scales is None else (9, 1))
        allowed = (8, 16, 24, 32, 64) if self.is_a5 else range(1 if takes_fewer else 64, 65)
        require(heads in allowed, f"{heads} heads")
        lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
        requests = _Requests(query, key, (layout_query, layout_key), *lengths, block_table, sparse_mode)
        self.launches.append(Launch(name, *requests.launch))

        picks = torch.full((len(query), 1, k), -1, dtype=torch.int32)
        for request, (count, end) in enumerate(zip(requests.counts.tolist(), lengths[0].tolist(), strict=True)):
            if count == 0:
                continue
            rows = slice(end - count, end)
            # Positions descend, so that a tie goes to the highest: the opposite of our rule.
            positions = torch.arange(int(requests.visible[end - 1]) - 1, -1, -1)
            slots = requests.slots(torch.tensor(request), positions, positions >= 0)
            keys = key.view(torch.int8).flatten(0, 2)[slots].view(key.dtype).float()
            products = _matmul(query[rows].float(), keys.T).relu_()
            if query.dtype == torch.int8 and not self.is_a5:
                products = (products * 2**-10).half().float()
            scores = _matmul(weights[rows, None], products)[:, 0]
            if key_scales is not None:
                scores *= key_scales.view(-1)[slots]
            if self.is_a5:
                scores = scores.bfloat16().float()
            scores.masked_fill_(positions >= requests.visible[rows, None], -torch.inf)
            best, order = (each[:, :k] for each in scores.sort(dim=1, descending=True, stable=True))
            picks[rows, 0, : order.shape[1]] = positions[order].where(best != -torch.inf, -1).int()
        picks[requests.visible == 0] = UNINITIALISED_INDEX
        return picks

    def npu_attention_update(self, lse, local_out, update_type):
        require(not self.is_a5, "the 950PR has no AttentionUpdate")
        require(update_type == 1 and 1 <= len(lse) == len(local_out) <= 16, "1 to 16 parts, with update_type 1")
        _dense(*lse, *local_out)
        lses, outs = torch.stack(lse), torch.stack(local_out)
        require(lses.dtype == torch.float32 and outs.dtype in (torch.float32, *HALVES), "dtypes")
        require(outs.dim() == 3 and outs.shape[:2] == lses.shape, "shapes")
        require(outs.shape[2] <= 512 and outs.shape[2] % 8 == 0, f"dim {outs.shape[2]}")
        self.launches.append(Launch("merge"))
        peak = lses.amax(0)
        merged = peak + (lses - peak).exp().sum(0).log()
        return (outs.float() * (lses - merged).exp()[..., None]).sum(0).to(outs.dtype), merged

    def npu_scatter_nd_update_(self, input, indices, updates):
        _dense(input, indices, updates)
        require(input.dtype == updates.dtype and input.dtype in (torch.float32, torch.int8, *HALVES), "dtypes")
        require(indices.dtype in (torch.int32, torch.int64) and indices.shape == (len(updates), 1), "indices")
        require(input.dim() == 2 and updates.shape[1:] == input.shape[1:], "shapes")
        require(((indices >= 0) & (indices < len(input))).all(), "a write outside the cache")
        self.launches.append(Launch("scatter"))
        input[indices[:, 0].long()] = updates
        return input

    def run(self, op: str, arguments: dict):
        """Calls a kernel with every argument of its schema, less those that must keep their defaults."""
        for name in ("pre_tokens", "next_tokens"):
            require(arguments.pop(name, 2**63 - 1) == 2**63 - 1, f"{name} must keep its default")
        for name in ("query_dtype", "key_dtype", "value_dtype"):
            require(arguments.pop(name, None) is None, f"{name} is for hifloat8 only")
        return getattr(self, op)(**arguments)
