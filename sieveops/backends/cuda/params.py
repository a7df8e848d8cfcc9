"""Kernel parameters by name.

A `Struct` lists the fields of a C++ struct. That one list gives the keywords by which the host fills it, the format
that packs it, and assertions with which the compiler holds every name, type and offset against the kernel's source.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

Values = tuple[Any, ...]  # a struct's scalars in order, with those of nested structs spliced in
Fill = Callable[..., Values]


class FieldType:
    """`format` is for the `struct` module, with its padding written out."""

    def __init__(self, name: str, format: str, alignment: int) -> None:
        self.name, self.format, self.alignment = name, format, alignment
        self.size = struct.calcsize(f"={format}")

    def condition(self, declared: str) -> str:
        """C++ that is true if the type `declared` is this one."""
        return f"reflect::is_same<{declared}, {self.name}>"

    def assertions(self) -> Iterator[str]:
        """C++ that checks the definition of this type, and of those within it."""
        yield from ()


class Scalar(FieldType):
    def __init__(self, name: str, format: str) -> None:
        super().__init__(name, format, struct.calcsize(f"={format}"))


class _Pointer(Scalar):
    def condition(self, declared: str) -> str:
        return f"reflect::is_pointer<{declared}>"


POINTER = _Pointer("a pointer", "Q")  # filled with an address, or 0
I32, U32, I64, F32 = Scalar("int", "i"), Scalar("u32", "I"), Scalar("i64", "q"), Scalar("float", "f")


class Enum(Scalar):
    """Filled with a member's place in `members`."""

    def __init__(self, name: str, members: Sequence[str]) -> None:
        super().__init__(name, "i")
        self._members = members

    def assertions(self) -> Iterator[str]:
        for code, member in enumerate(self._members):
            yield _assertion(f"{self.name}::{member} == {code}", f"the host has {self.name}::{member} as {code}")


class Array(FieldType):
    """Filled with its elements' values, end to end."""

    def __init__(self, element: "Struct", length: int) -> None:
        super().__init__(f"{element.name}[{length}]", element.format * length, element.alignment)
        self._element = element

    def assertions(self) -> Iterator[str]:
        return self._element.assertions()


class Struct(FieldType):
    """The C++ struct of this name, with these fields in this order."""

    def __init__(self, name: str, /, **fields: FieldType) -> None:
        self.fields, self._offsets, format, size = fields, {}, "", 0
        for field, kind in fields.items():
            gap = -size % kind.alignment
            self._offsets[field] = size + gap
            format, size = format + "x" * gap + kind.format, size + gap + kind.size
        alignment = max(kind.alignment for kind in fields.values())
        super().__init__(name, format + "x" * (-size % alignment), alignment)

    @cached_property
    def fill(self) -> Fill:
        """Takes each field as a keyword, and refuses a missing or an unknown one.

        It is generated, as a dataclass's `__init__` is: a loop over the fields would add microseconds to each launch.
        """
        values = (field if isinstance(kind, Scalar) else f"*{field}" for field, kind in self.fields.items())
        scope: dict[str, Fill] = {}
        exec(f"def fill(*, {', '.join(self.fields)}): return ({', '.join(values)},)", scope)
        scope["fill"].__qualname__ = f"{self.name}.fill"
        return scope["fill"]

    @property
    def zeros(self) -> Values:
        return struct.unpack(f"={self.format}", bytes(self.size))

    def partial(self, **fixed: Any) -> Fill:
        """`fill` with some fields given beforehand, for a prepared launch."""
        if unknown := fixed.keys() - self.fields.keys():
            raise TypeError(f"{self.name} has no field {', '.join(sorted(unknown))}")
        fill = FunctionType(self.fill.__code__, {})
        fill.__kwdefaults__, fill.__qualname__ = fixed, self.fill.__qualname__
        return fill

    def assertions(self) -> Iterator[str]:
        for field, kind in self.fields.items():
            member, offset = f"{self.name}::{field}", self._offsets[field]
            yield from kind.assertions()
            yield _assertion(kind.condition(f"decltype({member})"), f"the host has {member} as {kind.name}")
            yield _assertion(f"OFFSET_OF({self.name}, {field}) == {offset}", f"the host has {member} at byte {offset}")
        yield _assertion(f"sizeof({self.name}) == {self.size}", f"the host has {self.name} as {self.size} bytes")
        # A field that the host lacks could hide in padding, but a structured binding must name every one.
        names = ", ".join(f"{field}_" for field in self.fields)
        yield f"INLINE void host_lists_every_field({self.name} fields) {{ [[maybe_unused]] auto [{names}] = fields; }}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "fill"}


def _assertion(condition: str, message: str) -> str:
    return f'static_assert({condition}, "{message}");'
