"""The roofline of a case on an H100 SXM: a floor under any kernel's time, which none need reach."""

from sieveops._data.formats import find_format
from sieveops.bench.case import BLOCK_SIZE, INDEX_DIM, Case
from sieveops.bench.layer import layer_bytes

# Measured on the card: a streaming read, large matrix products, and an empty kernel in a graph.
BYTES_PER_MICROSECOND = 3.17e6
_BF16_FLOP_PER_MICROSECOND = 799e6
_FP8_FLOP_PER_MICROSECOND = 1520e6
_EMPTY_KERNEL_MICROSECONDS = 1.2
_VALUE_DIM = 512


def row_dim(format: str, dim: int | None = None) -> int:
    return dim or (find_format(format).dims or (576,))[0]


def token_bytes(format: str, dim: int | None = None) -> int:
    return find_format(format).layout(row_dim(format, dim)).bytes_per_token


def limit_of(case: Case) -> float | None:
    """Microseconds. Each op takes the longest of moving its bytes once, its matrix work, and an empty kernel."""
    if case.is_on_host:
        return None
    floors = (max(moved / BYTES_PER_MICROSECOND, busy, _EMPTY_KERNEL_MICROSECONDS) for moved, busy in _ops(case))
    return round(sum(floors), 1)


def _ops(case: Case) -> list[tuple[int, float]]:
    """Each op's bytes, and its microseconds on the tensor cores."""
    lengths = [length - back for length in case.seq_lens for back in range(case.rows_each)]
    pairs, picks_bytes, queries = sum(lengths), 4 * case.rows * case.k, case.rows * case.index_heads
    if case.op == "topk":
        return [(4 * pairs + picks_bytes, 0)]
    if case.op == "layer":
        return [(moved, 0) for moved in layer_bytes(case)]
    if case.op == "quantize_query":
        return [(queries * (3 * INDEX_DIM + 8), 0)]
    if case.trains:
        return [_training_op(case)]
    ops = []
    if case.scores_keys:
        scored = sum(case.seq_lens)
        if case.within:
            scored = pairs = case.rows * case.within * BLOCK_SIZE
        read = scored * token_bytes(case.index_format) + queries * (INDEX_DIM + 4)
        written = 4 * pairs if case.op == "logits" else picks_bytes
        ops.append((read + written, 2 * pairs * case.index_heads * INDEX_DIM / _FP8_FLOP_PER_MICROSECOND))
    if case.attends:
        most = case.max_length if case.picks == "all" else case.k
        # A request's rows may all pick the same keys, but a prefill's cover about all of its context.
        keys = sum(length if case.is_prefill else min(length, most) for length in case.seq_lens)
        widths = case.heads * (row_dim(case.format, case.dim) + (case.value_dim or _VALUE_DIM))
        moved = keys * token_bytes(case.format, case.dim) + 2 * case.rows * widths
        moved += 0 if case.picks == "all" else picks_bytes
        ops.append((moved, 2 * widths * sum(min(length, most) for length in lengths) / _BF16_FLOP_PER_MICROSECOND))
    return ops


def _training_op(case: Case) -> tuple[int, float]:
    """A backward forms the dots again and two gradients from them, and writes the keys' in fp32."""
    is_indexer = case.op in ("scores", "scores_backward")
    heads, dim = (case.index_heads, INDEX_DIM) if is_indexer else (case.heads, row_dim(case.format))
    queries, keys, columns = case.rows * heads, case.context * dim, case.rows * case.k
    if case.op == "backward":
        moved, widths = 4 * queries * (dim + _VALUE_DIM) + 6 * keys + 4 * columns, 3 * dim + 2 * _VALUE_DIM
    elif case.op == "scores_backward":
        moved, widths = 4 * queries * dim + 6 * keys + 8 * columns, 3 * dim
    else:
        moved, widths = 2 * queries * dim + 2 * keys + 8 * columns, dim
    picks = columns // 2 if case.picks == "half_empty" else columns
    return moved, 2 * picks * heads * widths / _BF16_FLOP_PER_MICROSECOND
