"""Index arithmetic: `to_slots`, `window_indices`, `localize`, and the steps of `dcp` that go with it."""

from functools import cache

from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops._ops.shard_candidates import ShardCandidatesCall
from sieveops._ops.shard_lengths import ShardLengthsCall
from sieveops.backends.cuda.batch_view import BATCH_VIEW, batch_view
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import I32, I64, POINTER, U32, Struct, Values
from sieveops.backends.cuda.portable.kernel import PortableOp, launch_threads, portable_spec, tile_threads
from sieveops.dispatch import LocalizeCall, ToSlotsCall, WindowIndicesCall

_LOCALIZE_THREADS = 512
_SHARD_VIEW = Struct("ShardView", round=U32, first=U32, interleave=U32)

_TO_SLOTS = portable_spec(
    "to_slots",
    Struct("Params", batch=BATCH_VIEW, positions=POINTER, out=POINTER, positions_stride=I64, out_stride=I64, width=I32),
)
_WINDOW_INDICES = portable_spec(
    "window_indices", Struct("Params", lengths=POINTER, out=POINTER, out_stride=I64, num_rows=I64, window=I32)
)
_LOCALIZE = portable_spec(
    "localize",
    Struct(
        "Params", positions=POINTER, out=POINTER, counts=POINTER, positions_stride=I64, width=I32, shard=_SHARD_VIEW
    ),
    THREADS=_LOCALIZE_THREADS,
)
_SHARD_LENGTHS = portable_spec("shard_lengths", Struct("Params", batch=BATCH_VIEW, out=POINTER, shard=_SHARD_VIEW))
_SHARD_CANDIDATES = portable_spec(
    "shard_candidates",
    Struct("Params", batch=BATCH_VIEW, positions=POINTER, score_bits=POINTER, out=POINTER, k=I32, shard=_SHARD_VIEW),
)


def _shard_view(call: LocalizeCall | ShardLengthsCall | ShardCandidatesCall) -> Values:
    step = call.interleave
    return _SHARD_VIEW.fill(
        round=min(call.world_size * step, 2**31), first=min(call.rank * step, 2**31), interleave=step
    )


@cache
def _boundless_cache() -> PagedCache:
    """Stands in for the whole of a sharded cache, so that only `max_length` clamps a global length."""
    return PagedCache.zeros("bf16", 1, INT32_MAX, dim=1, device="meta")


def _to_slots(call: ToSlotsCall) -> None:
    positions, out = call.positions, call.out
    rows, width = out.shape
    params = _TO_SLOTS.params.fill(
        batch=batch_view(call.batch, call.cache, rows),
        positions=positions.data_ptr(),
        out=out.data_ptr(),
        positions_stride=positions.stride(0),
        out_stride=out.stride(0),
        width=width,
    )
    launch_threads(_TO_SLOTS, out, tile_threads(rows, width), params)


def _window_indices(call: WindowIndicesCall) -> None:
    out = call.out
    rows, window = out.shape
    params = _WINDOW_INDICES.params.fill(
        lengths=call.lengths.data_ptr(), out=out.data_ptr(), out_stride=out.stride(0), num_rows=rows, window=window
    )
    launch_threads(_WINDOW_INDICES, out, tile_threads(rows, window), params)


def _localize(call: LocalizeCall) -> None:
    positions = call.positions
    rows, width = positions.shape
    params = _LOCALIZE.params.fill(
        positions=positions.data_ptr(),
        out=call.out.data_ptr(),
        counts=call.out_counts.data_ptr(),
        positions_stride=positions.stride(0),
        width=width,
        shard=_shard_view(call),
    )
    load(_LOCALIZE, positions.get_device()).launch((rows, 1, 1), _LOCALIZE_THREADS, 0, params)


def _shard_lengths(call: ShardLengthsCall) -> None:
    rows = call.out.shape[0]
    params = _SHARD_LENGTHS.params.fill(
        batch=batch_view(call.batch, _boundless_cache(), rows), out=call.out.data_ptr(), shard=_shard_view(call)
    )
    launch_threads(_SHARD_LENGTHS, call.out, tile_threads(rows, 1), params)


def _shard_candidates(call: ShardCandidatesCall) -> None:
    rows, k = call.positions.shape
    params = _SHARD_CANDIDATES.params.fill(
        batch=batch_view(call.batch, _boundless_cache(), rows),
        positions=call.positions.data_ptr(),
        score_bits=call.scores.data_ptr(),
        out=call.out.data_ptr(),
        k=k,
        shard=_shard_view(call),
    )
    launch_threads(_SHARD_CANDIDATES, call.out, tile_threads(rows, k), params)


TO_SLOTS = PortableOp(_to_slots, (_TO_SLOTS,))
WINDOW_INDICES = PortableOp(_window_indices, (_WINDOW_INDICES,))
LOCALIZE = PortableOp(_localize, (_LOCALIZE,))
SHARD_LENGTHS = PortableOp(_shard_lengths, (_SHARD_LENGTHS,))
SHARD_CANDIDATES = PortableOp(_shard_candidates, (_SHARD_CANDIDATES,))
