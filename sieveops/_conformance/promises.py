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

from sieveops._conformance.ambient import ambient_states
from sieveops._conformance.buffers import SAME_STRIDES, STYLES
from sieveops._conformance.case import FULL, QUICK, SMALL, Cases
from sieveops._conformance.shapes import uneven, with_batch
from sieveops._conformance.trial import Call, Trial, results_of, same_results
from sieveops._data.batch import Batch
from sieveops._data.cache import PagedCache
from sieveops._data.transforms import Rotary
from sieveops._dispatch.selection import plans
from sieveops._torch_internals import busy_wait, drop_cublas_workspaces
from sieveops.conformance.compare import Mismatch

Builder = Callable[..., Call]
_BUSY_CYCLES = 20_000_000  # about 10 ms

# For the builders that `add_promises` takes.
RAGGED: dict[str, Any] = {"rows": (1, 5, 0, 2), "padding": 2}
LENGTHS = (9000, 257, 3000, 0)
MOST_ROWS, LONGEST = 64, 16384
MOST_TOKENS = MOST_ROWS + LONGEST // 64
WIDE: dict[str, Any] = {"lengths": uneven(MOST_ROWS, 64), "capacity": LONGEST, "spare_pages": LONGEST // 64}

TINY_CALLS: dict[str, Builder] = {}


def _shuffled(t: Trial, builder: Builder, lengths: Sequence[int], **params: Any) -> Call:
    """Each call has the same shapes, but gives the lengths, and any ragged rows, to other requests."""
    if not isinstance(params.get("rows", 1), int):
        params["rows"] = t.random.sample(params["rows"], len(lengths))
    return builder(t, lengths=t.random.sample(lengths, len(lengths)), **params)


def over(builder: Builder, lengths: Sequence[int], **params: Any) -> Builder:
    return partial(_shuffled, builder=builder, lengths=lengths, **params)


def _outcome(t: Trial, placed: Call) -> Any:
    """The results, or what the op wrote in place."""
    result = t.launch(placed)
    return placed[placed.written] if placed.written else result


def _overwrite(placed: Call, source: Call) -> None:
    for target, tensor in zip(placed.tensors, source.tensors, strict=True):
        target.copy_(tensor)


def _restore(placed: Call, source: Call) -> None:
    """Undoes a run of an op that changes a tensor in place."""
    if placed.written and isinstance(placed[placed.written], Tensor):
        placed[placed.written].copy_(source[placed.written])


def _capture(t: Trial, placed: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    t.launch(t.admit(placed))
    with torch.cuda.graph(graph):
        result = _outcome(t, placed)
    return graph, result


def _capture_apart(t: Trial, placed: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """On the usual stream, but with its own cuBLAS workspace: PyTorch gives a stream's graphs one between them."""
    drop_cublas_workspaces()
    captured = _capture(t, placed)
    drop_cublas_workspaces()
    return captured


def _layout(t: Trial, builder: Builder, style: str) -> None:
    t.check(builder(t), style=style)


def _repeatable(t: Trial, builder: Builder) -> None:
    call = builder(t)
    first, placed = t.check(call), t.place(call)
    for _ in range(10 if t.device.type == "cuda" else 1):
        _restore(placed, call)
        same_results(_outcome(t, placed), first, "of a second run")


def _ambient_state(t: Trial, builder: Builder) -> None:
    call = builder(t)
    expected = t.check(call)
    for name, state in ambient_states(t.device).items():
        placed = t.place(call)
        plans.clear()  # so that what a backend prepares is prepared in this state
        with state():
            result = _outcome(t, placed)
        same_results(result, expected, f"under {name}")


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
    captured, streams = [_capture_apart(t, call) for call in placed], [torch.cuda.Stream() for _ in calls]
    originals = [t.place(call) for call in calls]
    torch.cuda.synchronize()
    snapshots = []
    for turn in range(20):
        for index, ((graph, result), stream, want) in enumerate(zip(captured, streams, expected, strict=True)):
            with torch.cuda.stream(stream):
                if turn == 0:  # so that the replays queue up, and then run side by side
                    busy_wait(_BUSY_CYCLES)
                _restore(placed[index], originals[index])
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
        busy_wait(_BUSY_CYCLES)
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
    same_results(placed[call.written] if call.written else result, expected, "under torch.compile")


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
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, MOST_ROWS):
        for length in (64, 513, 1024, 2049, 4096, 8193, LONGEST):
            t.launch(t.admit(_cut_down(largest, rows, length)))
    for _ in range(50):
        placed = t.admit(_cut_down(largest, t.random.randint(1, MOST_ROWS), t.random.randint(64, LONGEST)))
        with _watch_compilers() as loaded:
            t.launch(placed)
        if loaded:
            raise Mismatch(f"a new shape made {loaded[0]} load a kernel after the warm-up")


def _cut_down(call: Call, rows: int, length: int) -> Call:
    """An op's largest call with fewer rows, a narrower table or scores, and a smaller cache."""
    op, pages = call.op.__name__, -(-length // 64)
    count = rows + pages if op in ("store", "gather") else rows

    def cut(value: Any) -> Any:
        if isinstance(value, PagedCache):
            return PagedCache(value.format, *(plane[: rows + pages] for plane in value.planes))
        if isinstance(value, Batch) and value.block_table is not None:
            return Batch.causal(value.lengths[:rows], value.block_table[:rows, :pages].contiguous())
        if isinstance(value, Rotary):
            return Rotary(value.table, value.positions[:count], offset=value.offset, interleaved=value.interleaved)
        if not isinstance(value, Tensor):
            return value
        if op == "topk" and value.dim() == 2:
            value = value[:, :length]
        return value.narrow(1 if op.startswith("merge") else 0, 0, count).contiguous()

    changes = {name: cut(value) for name, value in call.arguments.items()}
    stated = {"plain_topk": False, "num_rows": rows}
    return call.but(**changes | {name: value for name, value in stated.items() if name in changes})


def add_promises(
    cases: Cases, *, tiny: Builder, serving: dict[str, Builder], largest: Builder, growing: Builder | None = None
) -> None:
    """Adds the cases that every op has.

    Args:
        tiny: a call small enough for the interpreter, which passes every tensor argument.
        serving: calls as an engine makes them, by name; "" is the usual one. A builder's calls differ in their
            contents, but never in their shapes.
        largest: a call of `MOST_ROWS` rows and `LONGEST` positions, to be cut down to other shapes.
        growing: for an op with a batch, a builder that takes `lengths`.
    """
    if not cases.form:
        TINY_CALLS[cases.op] = tiny
    for style in STYLES[1:]:
        size = SMALL if style in ("padded", "misaligned") else QUICK
        cases.add(f"layout/{style}", size, _layout, builder=tiny, style=style)
    cases.add("promise/ambient_state", QUICK, _ambient_state, builder=tiny)
    cases.add("promise/torch_compile", FULL, _traced, builder=tiny)
    cases.add("promise/no_recompilation", FULL, _no_recompilation, gpus=1, builder=largest)
    if growing:
        cases.add("promise/graph/growing_lengths", QUICK, _graph_of_growing_lengths, gpus=1, builder=growing)
    add_serving_promises(cases, serving)


def add_serving_promises(cases: Cases, serving: dict[str, Builder], gpus: int = 0) -> None:
    """Those of `add_promises` that take calls as an engine makes them. `gpus` is for those that need none."""
    for variant, builder in serving.items():
        suffix, size = (f"/{variant}", FULL) if variant else ("", QUICK)
        for style in ("padded", "misaligned", "transposed"):
            cases.add(f"layout/{style}/serving{suffix}", size, _layout, gpus, builder=builder, style=style)
        cases.add(f"promise/repeatable{suffix}", QUICK, _repeatable, gpus, builder=builder)
        cases.add(f"promise/same_shapes_elsewhere{suffix}", QUICK, _same_shapes_elsewhere, gpus=1, builder=builder)
        cases.add(f"promise/graph{suffix}", QUICK, _graph, gpus=1, builder=builder)
        cases.add(f"promise/overlapping_graphs{suffix}", QUICK, _overlapping_graphs, gpus=1, builder=builder)
        cases.add(f"promise/slow_producer{suffix}", QUICK, _slow_producer, gpus=1, builder=builder)
        cases.add(f"promise/other_device{suffix}", QUICK, _other_device, gpus=2, builder=builder)
