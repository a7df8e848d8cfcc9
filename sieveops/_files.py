"""Writes the files that commands are asked for: whole, or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: Path) -> None:
    """For use before a long run, which must not be lost to a mistyped path."""
    target = path if path.exists() else path.resolve().parent
    if path.is_dir() or not path.resolve().parent.is_dir() or not os.access(target, os.W_OK):
        raise ValueError(f"cannot write {path}: it must be a file in a writable folder that exists")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. A failure leaves what was there."""
    try:
        if _can_be_replaced(path):
            yield from _beside(path.resolve())
        else:
            with path.open("wb") as file:
                yield file
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _can_be_replaced(path: Path) -> bool:
    """A pipe or a device cannot, nor a file in a read-only folder."""
    return not path.exists() or (path.is_file() and os.access(path.resolve().parent, os.W_OK))


def _beside(target: Path) -> Iterator[BinaryIO]:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
