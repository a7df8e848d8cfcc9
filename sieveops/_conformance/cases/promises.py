"""What holds for every op: any memory layout, the same bits each time, streams, graphs, tracing and compilation."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sieveops._conformance import builders as build
from sieveops._conformance.buffers import SAME_STRIDES, STYLES
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.cases.shapes import uneven, with_batch
from sieveops._conformance.trial import Call, Trial, results_of, same_results
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._dispatch.interface import OPS
from sieveops.conformance.compare import Mismatch

Builder = Callable[..., Call]
_BY_OP = {op: Cases(op) for op in OPS}
GROUPS = tuple(_BY_OP.values())
_BUSY_CYCLES = 20_000_000  # about 10 ms


def _shuffled(t: Trial, builder: Builder, lengths: Sequence[int], **params: Any) -> Call:
    """Each call has the same shapes, but gives the lengths, and any ragged rows, to other requests."""
    if not isinstance(params.get("rows", 1), int):
        params["rows"] = t.random.sample(params["rows"], len(lengths))
    return builder(t, lengths=t.random.sample(lengths, len(lengths)), **params)


def _over(builder: Builder, lengths: Sequence[int], **params: Any) -> Builder:
    return partial(_shuffled, builder=builder, lengths=lengths, **params)


_RAGGED: dict[str, Any] = {"rows": (1, 5, 0, 2), "padding": 2}
_LENGTHS = (9000, 257, 3000, 0)
_WINDOWED: dict[str, Any] = {"format": "fp8_ds_v4", "pattern": "window", "k": 128, "sink": True, "heads": 64}

# Calls small enough for the interpreter, which between them pass every tensor argument.
_TINY: dict[str, Builder] = {
    "store": partial(build.store, rope=64),
    "gather": partial(build.gather, shape=(3, 5)),
    "quantize_query": partial(build.quantize_query, heads=8),
    "indexer_logits": partial(build.indexer_logits, rows=(2, 1), heads=32),
    "topk": partial(build.topk, rows=3, lengths="uneven", starts=True, scores=True),
    "indexer_topk": partial(build.indexer_topk, rows=2, heads=32, k=66),
    "sparse_attention": partial(build.sparse_attention, rows=(2, 1), k=32, rope=64, counts=True, sink=True),
    "merge_partials": partial(build.merge_partials, rows=2, heads=3, sink=True),
    "merge_topk": build.merge_topk,
    "to_slots": partial(build.to_slots, rows=(2, 1), kind="packed"),
    "window_indices": build.window_indices,
    "localize": build.localize,
}

# Calls as an engine makes them. A builder's calls differ in their contents, but never in their shapes.
_SERVING: dict[str, Builder] = {
    "store": partial(build.store, count=40, page_size=64),
    "store/index": partial(build.store, format="fp8_index", count=40, page_size=64),
    "gather": partial(build.gather, shape=(300,), page_size=64),
    "quantize_query": build.quantize_query,
    "indexer_logits": _over(build.indexer_logits, _LENGTHS),
    "indexer_logits/ragged": _over(build.indexer_logits, _LENGTHS, heads=32, **_RAGGED),
    "topk": partial(build.topk, rows=4, width=70000, k=2048, lengths="uneven", values="rectified"),
    "topk/many_rows": partial(build.topk, rows=140, width=9000, k=2048, lengths="uneven", scores=True),
    "indexer_topk": _over(build.indexer_topk, _LENGTHS),
    "indexer_topk/ragged": _over(build.indexer_topk, _LENGTHS, heads=32, scores=True, **_RAGGED),
    "sparse_attention": _over(build.sparse_attention, _LENGTHS, heads=128, k=2048),
    "sparse_attention/ragged": _over(build.sparse_attention, _LENGTHS, k=2048, format="bf16", counts=True, **_RAGGED),
    "sparse_attention/two_caches": _over(build.sparse_attention, _LENGTHS, extra={"k": 512, "ratio": 4}, **_WINDOWED),
    "merge_partials": partial(build.merge_partials, parts=8, heads=64),
    "merge_topk": partial(build.merge_topk, parts=4, width=2048, k=2048, is_sorted=True),
    "to_slots": _over(build.to_slots, _LENGTHS, k=2048),
    "window_indices": build.window_indices,
    "localize": partial(build.localize, k=2048),
}


def _outcome(t: Trial, placed: Call) -> Any:
    """The results, or for `store` the cache."""
    result = t.launch(placed)
    return placed["cache"] if result is None else result


def _overwrite(placed: Call, source: Call) -> None:
    for target, tensor in zip(placed.tensors, source.tensors, strict=True):
        target.copy_(tensor)


def _capture(t: Trial, placed: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    t.launch(t.admit(placed))
    with torch.cuda.graph(graph):
        result = _outcome(t, placed)
    return graph, result


def _layout(t: Trial, builder: Builder, style: str) -> None:
    t.check(builder(t), style=style)


def _repeatable(t: Trial, builder: Builder) -> None:
    call = builder(t)
    first, placed = t.check(call), t.place(call)
    for _ in range(10 if t.device.type == "cuda" else 1):
        same_results(_outcome(t, placed), first, "of a second run")


def _same_shapes_elsewhere(t: Trial, builder: Builder) -> None:
    """A backend that remembers a call's shapes must remember neither its addresses nor their alignment."""
    occupants = []
    for style in (*SAME_STRIDES, *SAME_STRIDES):
        call = builder(t)
        occupants += [t.check(call, style=style), t.place(call)]


def _replay(t: Trial, calls: Sequence[Call]) -> None:
    """Captures the first call, and replays it over each one's contents with eager calls in between."""
    placed = t.place(calls[0])
    graph, result = _capture(t, placed)
    for call in (*calls[1:], calls[0]):
        eager = t.check(call)
        _overwrite(placed, call)
        graph.replay()
        same_results(result, eager, "of a replay")


def _graph(t: Trial, builder: Builder) -> None:
    _replay(t, [builder(t) for _ in range(3)])


def _graph_of_growing_lengths(t: Trial, builder: Builder) -> None:
    call = builder(t, lengths=(4000, 4000))
    _replay(t, [with_batch(call, lengths=t.ints(lengths)) for lengths in ([256, 256], [257, 4000], [1, 0])])


def _overlapping_graphs(t: Trial, builder: Builder) -> None:
    calls = [builder(t), builder(t)]
    expected, placed = [t.check(call) for call in calls], [t.place(call) for call in calls]
    captured, streams = [_capture(t, call) for call in placed], [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    snapshots = []
    for turn in range(20):
        for (graph, result), stream, want in zip(captured, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                if turn == 0:  # so that the replays queue up, and then run side by side
                    torch.cuda._sleep(_BUSY_CYCLES)
                graph.replay()
                snapshots.append(([each.clone() for each in results_of(result)], want))
    torch.cuda.synchronize()
    for got, want in snapshots:
        same_results(got, want, "of overlapping replays")


def _slow_producer(t: Trial, builder: Builder) -> None:
    """The inputs arrive late on a side stream, and the call may not wait for them on the host."""
    call, placed, stream = builder(t), t.place(builder(t)), torch.cuda.Stream()
    expected = t.check(call)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_BUSY_CYCLES)
        _overwrite(placed, call)
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            result = _outcome(t, placed)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        same_results(result, expected, "on a side stream")


def _other_device(t: Trial, builder: Builder) -> None:
    call = builder(t)
    expected, placed = t.check(call), t.place(call)
    with torch.cuda.device((t.device.index + 1) % torch.cuda.device_count()):
        result = _outcome(t, placed)
    same_results(result, expected, "while another device is current")


def _traced(t: Trial, builder: Builder) -> None:
    call, backend = builder(t), t.backend
    expected, placed, op = t.check(call), t.place(call), call.op
    torch.compiler.reset()
    result = torch.compile(lambda arguments: op(**arguments, backend=backend), fullgraph=True, backend="aot_eager")(
        placed.arguments
    )
    same_results(placed["cache"] if result is None else result, expected, "under torch.compile")


@contextlib.contextmanager
def _watch_compilers() -> Iterator[list[str]]:
    """Lists each kernel that Triton or cuda-python loads, whether compiled afresh or read from a disk cache."""
    loaded: list[str] = []

    def noting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            loaded.append(name)
            return original(*args, **kwargs)

        return wrapper

    with contextlib.ExitStack() as stack:
        for module, path in (
            ("triton.compiler", "CompiledKernel.__init__"),
            ("cuda.bindings.driver", "cuModuleLoadData"),
        ):
            with contextlib.suppress(ImportError):
                *owners, name = path.split(".")
                owner = getattr(import_module(module), owners[0]) if owners else import_module(module)
                stack.enter_context(mock.patch.object(owner, name, noting(module, getattr(owner, name))))
        yield loaded


def _no_recompilation(t: Trial, builder: Builder) -> None:
    """The warm-up takes powers of two, and one more, for the batch size and the length."""
    largest = t.move(builder(t))
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, _MOST_ROWS):
        for length in (64, 513, 1024, 2049, 4096, 8193, _LONGEST):
            t.launch(t.admit(_cut_down(largest, rows, length)))
    for _ in range(50):
        placed = t.admit(_cut_down(largest, t.random.randint(1, _MOST_ROWS), t.random.randint(64, _LONGEST)))
        with _watch_compilers() as loaded:
            t.launch(placed)
        if loaded:
            raise Mismatch(f"a new shape made {loaded[0]} load a kernel after the warm-up")


def _cut_down(call: Call, rows: int, length: int) -> Call:
    """A call of `_LARGEST` with fewer rows, a narrower table or scores, and a smaller cache."""
    op, pages = call.op.__name__, -(-length // 64)
    count = rows + pages if op in ("store", "gather") else rows

    def cut(value: Any) -> Any:
        if isinstance(value, PagedCache):
            return PagedCache(value.format, *(plane[: rows + pages] for plane in value.planes))
        if isinstance(value, Batch) and value.block_table is not None:
            return Batch.causal(value.lengths[:rows], value.block_table[:rows, :pages].contiguous())
        if not isinstance(value, Tensor):
            return value
        if op == "topk" and value.dim() == 2:
            value = value[:, :length]
        return value.narrow(1 if op.startswith("merge") else 0, 0, count).contiguous()

    changes = {name: cut(value) for name, value in call.arguments.items()}
    return call.but(**changes | ({"plain_topk": False} if op == "sparse_attention" else {}))


_MOST_ROWS, _LONGEST = 64, 16384
_MOST_TOKENS = _MOST_ROWS + _LONGEST // 64
_WIDE: dict[str, Any] = {"lengths": uneven(_MOST_ROWS, 64), "capacity": _LONGEST, "spare_pages": _LONGEST // 64}
_LARGEST: dict[str, Builder] = {
    "store": partial(build.store, count=_MOST_TOKENS, page_size=1),
    "gather": partial(build.gather, shape=(_MOST_TOKENS,), page_size=1),
    "quantize_query": partial(build.quantize_query, rows=_MOST_ROWS),
    "indexer_logits": partial(build.indexer_logits, **_WIDE),
    "topk": partial(build.topk, rows=_MOST_ROWS, width=_LONGEST, k=2048, lengths="uneven"),
    "indexer_topk": partial(build.indexer_topk, **_WIDE),
    "sparse_attention": partial(build.sparse_attention, heads=64, k=2048, **_WIDE),
    "merge_partials": partial(build.merge_partials, rows=_MOST_ROWS),
    "merge_topk": partial(build.merge_topk, rows=_MOST_ROWS),
    "to_slots": partial(build.to_slots, **_WIDE),
    "window_indices": partial(build.window_indices, rows=_MOST_ROWS),
    "localize": partial(build.localize, rows=_MOST_ROWS),
}

for op, cases in _BY_OP.items():
    for style in STYLES[1:]:
        size = SMALL if style in ("padded", "misaligned") else QUICK
        cases.add(f"layout/{style}", size, _layout, builder=_TINY[op], style=style)
    cases.add("promise/torch_compile", FULL, _traced, builder=_TINY[op])
    cases.add("promise/no_recompilation", FULL, _no_recompilation, gpus=1, builder=_LARGEST[op])

for key, builder in _SERVING.items():
    op, _, variant = key.partition("/")
    cases, suffix = _BY_OP[op], f"/{variant}" if variant else ""
    for style in ("padded", "misaligned", "transposed"):
        cases.add(f"layout/{style}/serving{suffix}", FULL if variant else QUICK, _layout, builder=builder, style=style)
    cases.add(f"promise/repeatable{suffix}", QUICK, _repeatable, builder=builder)
    cases.add(f"promise/same_shapes_elsewhere{suffix}", QUICK, _same_shapes_elsewhere, gpus=1, builder=builder)
    cases.add(f"promise/graph{suffix}", QUICK, _graph, gpus=1, builder=builder)
    cases.add(f"promise/overlapping_graphs{suffix}", QUICK, _overlapping_graphs, gpus=1, builder=builder)
    cases.add(f"promise/slow_producer{suffix}", QUICK, _slow_producer, gpus=1, builder=builder)
    cases.add(f"promise/other_device{suffix}", QUICK, _other_device, gpus=2, builder=builder)

for op, builder in (
    ("indexer_logits", build.indexer_logits),
    ("indexer_topk", build.indexer_topk),
    ("sparse_attention", partial(build.sparse_attention, heads=64, k=2048, pattern="holes")),
    ("to_slots", partial(build.to_slots, k=2048)),
):
    _BY_OP[op].add("promise/graph/growing_lengths", QUICK, _graph_of_growing_lengths, gpus=1, builder=builder)
