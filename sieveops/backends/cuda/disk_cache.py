"""Keeps compiled kernels on disk. Any fault in the folder costs a compilation and nothing more."""

import contextlib
import hashlib
import logging
import os
import uuid
from functools import cache
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_logger = logging.getLogger("sieveops")


def folder() -> Path:
    if chosen := os.environ.get("SIEVEOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "sieveops"


def load(name: str) -> bytes | None:
    """The stored bytes, or None if they are missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if digest == _digest(name, payload) else None


def save(name: str, payload: bytes) -> None:
    """Writes beside the target and renames, so that a racing reader sees a whole file or none."""
    directory = folder()
    draft = directory / f".{uuid.uuid4().hex}.tmp"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(name, payload) + payload)
        draft.replace(directory / name)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        _warn_once(directory, error.strerror)


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


@cache
def _warn_once(directory: Path, cause: str | None) -> None:
    _logger.warning(
        "cannot keep compiled kernels in %s (%s), so each process compiles its own; "
        "set SIEVEOPS_CACHE_DIR to a writable folder",
        directory,
        cause,
    )
