"""Keeps a damaged or read-only Triton cache from failing a call. Triton itself raises on both."""

import json
import logging
import struct
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any

from sieveops.backends.triton.lib import internals

_ELF_TABLES = struct.Struct("<32xQQ6x4H")  # where the program and section headers start, and their sizes and counts
_reported: set[str] = set()


def despite_cache(compile_kernel: Callable[[], Any], load: Callable[[Any], object]) -> Any:
    """Compiles and loads a kernel, in a folder of this process if Triton's own cannot be used."""

    def attempt() -> Any:
        compiled = compile_kernel()
        if not _is_whole(internals.binary_of(compiled)):
            raise OSError("a kernel's binary is cut short")
        load(compiled)
        return compiled

    try:
        return attempt()
    except (OSError, json.JSONDecodeError) as error:
        folder = internals.cache_folder()
        with internals.caching_in(_spare_folder().name):
            compiled = attempt()
        if folder not in _reported:
            _reported.add(folder)
            message = "Triton's cache %s is damaged or read-only, so each process compiles some kernels again: %s"
            logging.getLogger("sieveops").warning(message, folder, error)
        return compiled


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sieveops-triton-")


def _is_whole(binary: bytes) -> bool:
    """An ELF file ends with its tables. The driver is given no length, and would read past a short one."""
    if len(binary) < _ELF_TABLES.size:
        return False
    programs, sections, program_size, num_programs, section_size, num_sections = _ELF_TABLES.unpack_from(binary)
    return len(binary) >= max(programs + program_size * num_programs, sections + section_size * num_sections)
