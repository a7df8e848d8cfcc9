"""Every call into Triton beyond its language. These are not stable across its releases."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITCallable
from triton.tools.tensor_descriptor import TensorDescriptor as TensorDescriptor

from sieveops._version import __version__

IS_INTERPRETING = bool(triton.knobs.runtime.interpret)


class _Source(ASTSource):
    """Triton 3.6's own disk key depends on which kernels the process has used before, so a warm cache would miss."""

    def hash(self) -> str:
        definitions: dict[str, str] = {}
        constants = [_describe(each, definitions) for each in (self.fn, *self.constants.values())]
        key = (__version__, self.signature, self.attrs, constants, sorted(definitions.items()))
        return hashlib.sha256(repr(key).encode()).hexdigest()


def _describe(value: Any, definitions: dict[str, str]) -> str:
    """Text that stands for a value in a kernel. A function's source and all that it names go into `definitions`."""
    if isinstance(value, JITCallable):
        function = value.fn
        name = f"{function.__module__}.{function.__qualname__}"
        if name not in definitions:
            definitions[name] = ""  # it may call itself
            named = [(key, _describe(each, definitions)) for key, each in _named_in(function)]
            definitions[name] = repr((value.src, function.__code__.co_firstlineno, function.__defaults__, named))
        return name
    return repr(value._fields if isinstance(value, type) and hasattr(value, "_fields") else value)


def _named_in(function: Any) -> list[tuple[str, Any]]:
    """The Triton functions, constants and named tuples that a function reads from its module, or through ours."""
    names, scope = sorted(_names_in(function.__code__)), function.__globals__
    modules = [each for each in map(scope.get, names) if isinstance(each, ModuleType)]
    scopes = [scope, *(vars(each) for each in modules if each.__name__.startswith("sieveops"))]
    found = [(name, each[name]) for each in scopes for name in names if name in each]
    return [(name, value) for name, value in found if isinstance(value, (JITCallable, tl.constexpr, type))]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def compile_kernel(
    kernel: Any,
    types: Sequence[Any],
    constants: Sequence[Any],
    hints: dict[tuple[int, ...], list[Any]],
    options: dict[str, Any],
    chip: str | None,
) -> Any:
    """`types` are those of the kernel's first parameters, and `constants` the values of the rest."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    source = _Source(kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants, strict=True)), hints)
    return triton.compile(source, None if chip is None else _target(chip), {**options, "enable_fp_fusion": True})


def _target(chip: str) -> GPUTarget:
    return GPUTarget("hip", chip, 64) if chip.startswith("gfx") else GPUTarget("cuda", int(chip[2:]), 32)


def binary_of(compiled: Any) -> bytes:
    return bytes(compiled.kernel)


def load(compiled: Any) -> None:
    """Asking for a grid loads the kernel and builds its launcher, which Triton keeps in its cache too."""
    compiled[1, 1, 1]


def has_own_builder() -> bool:
    """Whether the program builds Triton's C modules in its own way."""
    return triton.knobs.build.impl is not None


def assembler_for(capability: int) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(capability).path)


def launcher_of(compiled: Any, grid: tuple[int, ...]) -> Callable[[int, tuple[Any, ...]], None]:
    """What launches a loaded kernel, given a stream and every argument. Addresses may be plain integers."""
    run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(stream: int, arguments: tuple[Any, ...], owner: Any = compiled) -> None:  # a freed kernel is unloaded
        run(x, y, z, stream, function, metadata, None, None, None, *arguments)

    return launch


def moved_descriptor(descriptor: TensorDescriptor) -> Callable[[int], TensorDescriptor]:
    """What gives the same descriptor at another address. It holds no tensor."""
    fields, dtype = vars(descriptor) | {"base": None}, descriptor.base.dtype

    def at(address: int) -> TensorDescriptor:
        moved = object.__new__(TensorDescriptor)
        vars(moved).update(fields, base=SimpleNamespace(data_ptr=lambda: address, dtype=dtype))
        return moved

    return at


def cache_folder() -> str:
    return str(triton.knobs.cache.dir)


@contextmanager
def caching_in(folder: str) -> Iterator[None]:
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


def was_imported_compiling() -> bool:
    """Whether Triton's own functions were defined before the interpreter was asked for."""
    return isinstance(tl.sum, triton.JITFunction)
