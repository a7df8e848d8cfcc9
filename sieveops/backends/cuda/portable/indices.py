"""Index arithmetic: `to_slots`, `window_indices`, `localize`, and the steps of `dcp` that go with it."""

from functools import cache

from sieveops._data.cache import PagedCache
from sieveops._data.checks import INT32_MAX
from sieveops._ops.shard_candidates import ShardCandidatesCall
from sieveops._ops.shard_lengths import ShardLengthsCall
from sieveops.backends.cuda.batch_view import BATCH_VIEW, batch_view
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.portable.kernel import PortableOp, launch_threads, portable_spec
from sieveops.dispatch import LocalizeCall, ToSlotsCall, WindowIndicesCall

_TILE_COLUMNS = 128  # as in row_tiles.cuh
_LOCALIZE_THREADS = 512
_SHARD_VIEW = "3I"

_TO_SLOTS = portable_spec("to_slots", BATCH_VIEW + "2P2qi")
_WINDOW_INDICES = portable_spec("window_indices", "2P2qi")
_LOCALIZE = portable_spec("localize", "3Pqi" + _SHARD_VIEW, THREADS=_LOCALIZE_THREADS)
_SHARD_LENGTHS = portable_spec("shard_lengths", BATCH_VIEW + "P" + _SHARD_VIEW)
_SHARD_CANDIDATES = portable_spec("shard_candidates", BATCH_VIEW + "3Pi" + _SHARD_VIEW)


def _tile_threads(rows: int, width: int) -> int:
    return rows * -(-width // _TILE_COLUMNS) * 32


def _shard_view(call: LocalizeCall | ShardLengthsCall | ShardCandidatesCall) -> tuple[int, int, int]:
    return min(call.world_size * call.interleave, 2**31), min(call.rank * call.interleave, 2**31), call.interleave


@cache
def _boundless_cache() -> PagedCache:
    """Stands in for the whole of a sharded cache, so that only `max_length` clamps a global length."""
    return PagedCache.zeros("bf16", 1, INT32_MAX, dim=1, device="meta")


def _to_slots(call: ToSlotsCall) -> None:
    positions, out = call.positions, call.out
    rows, width = out.shape
    launch_threads(
        _TO_SLOTS,
        out,
        _tile_threads(rows, width),
        *batch_view(call.batch, call.cache, rows),
        *(positions.data_ptr(), out.data_ptr(), positions.stride(0), out.stride(0), width),
    )


def _window_indices(call: WindowIndicesCall) -> None:
    out = call.out
    rows, window = out.shape
    params = (call.lengths.data_ptr(), out.data_ptr(), out.stride(0), rows, window)
    launch_threads(_WINDOW_INDICES, out, _tile_threads(rows, window), *params)


def _localize(call: LocalizeCall) -> None:
    positions = call.positions
    rows, width = positions.shape
    params = (positions.data_ptr(), call.out.data_ptr(), call.out_counts.data_ptr(), positions.stride(0), width)
    load(_LOCALIZE, positions.get_device()).launch((rows, 1, 1), _LOCALIZE_THREADS, 0, *params, *_shard_view(call))


def _shard_lengths(call: ShardLengthsCall) -> None:
    rows = call.out.shape[0]
    params = (*batch_view(call.batch, _boundless_cache(), rows), call.out.data_ptr(), *_shard_view(call))
    launch_threads(_SHARD_LENGTHS, call.out, _tile_threads(rows, 1), *params)


def _shard_candidates(call: ShardCandidatesCall) -> None:
    rows, k = call.positions.shape
    launch_threads(
        _SHARD_CANDIDATES,
        call.out,
        _tile_threads(rows, k),
        *batch_view(call.batch, _boundless_cache(), rows),
        *(call.positions.data_ptr(), call.scores.data_ptr(), call.out.data_ptr(), k, *_shard_view(call)),
    )


TO_SLOTS = PortableOp(_to_slots, (_TO_SLOTS,))
WINDOW_INDICES = PortableOp(_window_indices, (_WINDOW_INDICES,))
LOCALIZE = PortableOp(_localize, (_LOCALIZE,))
SHARD_LENGTHS = PortableOp(_shard_lengths, (_SHARD_LENGTHS,))
SHARD_CANDIDATES = PortableOp(_shard_candidates, (_SHARD_CANDIDATES,))
