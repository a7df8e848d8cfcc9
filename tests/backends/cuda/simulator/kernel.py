"""What stands in for a loaded kernel: its PTX, run by the simulator's library."""

import ctypes
import hashlib
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from sieveops.backends.cuda import disk_cache, jit
from tests.backends.cuda.simulator.ptx import Program

_SOURCES = Path(__file__).parent
_OPTIONS = ("-std=c++20", "-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-march=native", "-shared", "-fPIC")
_EXACT = ("-ffp-contract=off", "-frounding-math", "-fno-strict-aliasing", "-fno-math-errno")
_MOST_SHARED_BYTES, _MOST_THREADS_AN_SM, _SMS_A_GROUP = 232448, 2048, 16


class KernelFault(RuntimeError):
    """What would be a fault, a hang or a race on the GPU."""


@cache
def _library():
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    name = f"simulator-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:32]}.bin"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "simulator.so"
        if built := disk_cache.load(name):
            path.write_bytes(built)
        else:
            subprocess.run(["g++", *_OPTIONS, *_EXACT, _SOURCES / "run.cpp", "-o", path], check=True)
            disk_cache.save(name, path.read_bytes())
        library = ctypes.CDLL(path)
    library.load_program.restype = library.launch_program.restype = ctypes.c_char_p
    return library


def _ptx_of(spec):
    """A virtual target skips ptxas, and gives the PTX its own name in the kernel cache."""
    compile_kernel = jit.compile_kernel

    def as_ptx(spec, chip):
        compiled = compile_kernel(spec, chip, line_info=True)
        return compiled._replace(cubin=compiled.ptx)

    with mock.patch.multiple(jit, compile_kernel=as_ptx, target_of=lambda _: "compute_90a"):
        return jit.cubin_for(spec, "sm90").decode()


class Kernel:
    def __init__(self, spec, gpu):
        self._spec, self._gpu = spec, gpu
        self._program, self._handle = Program(_ptx_of(spec)), ctypes.c_void_p()
        self._check(_library().load_program(self._program.assembled().encode(), ctypes.byref(self._handle)))

    def launch(self, grid, threads, shared_bytes, params, cluster=1):
        is_valid = 0 < min(grid) <= max(grid[1:]) < 65536 and grid[0] % cluster == 0 and cluster <= 16
        if not is_valid or threads > 1024 or shared_bytes + self._program.static_shared_bytes > _MOST_SHARED_BYTES:
            raise KernelFault(f"{self._spec.source} cannot launch as {grid, threads, shared_bytes, cluster}")
        self._gpu.launches.append(self._spec)
        packed = ctypes.create_string_buffer(struct.pack(f"={self._spec.params.format}", *params))
        buffers = [(ctypes.addressof(each), len(each)) for each in (packed, *self._program.buffers)]
        with self._gpu.allocations() as tensors:
            ends = [end for start, size in buffers + tensors for end in (start, start + size)]
            shape = struct.pack("6I", *grid, threads, cluster, shared_bytes)
            ranges, seed = struct.pack(f"{len(ends)}Q", *ends), ctypes.c_uint64(self._gpu.random.getrandbits(64))
            self._check(_library().launch_program(self._handle, shape, packed, ranges, len(ends), seed))

    def resident_clusters(self, threads, shared_bytes, cluster, partition):
        """By threads and shared memory alone: PTX does not tell the registers."""
        shared_bytes += self._program.static_shared_bytes
        blocks = min(_MOST_THREADS_AN_SM // threads, (_MOST_SHARED_BYTES + 1024) // (shared_bytes + 1024))
        groups, rest = divmod(partition.sms, _SMS_A_GROUP)
        return groups * (_SMS_A_GROUP * blocks // cluster) + rest * blocks // cluster

    def _check(self, message):
        if message:
            text = re.sub(r"@(\d+)", lambda found: self._program.describe(int(found[1])), message.decode())
            raise KernelFault(f"{self._spec.source}: {text}")
