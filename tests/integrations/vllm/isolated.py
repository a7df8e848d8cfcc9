"""Runs each engine in a process of its own. On a CPU that is forked from one which has already imported vLLM."""

import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from tests.integrations.vllm.settings import ON_GPU

ENGINE = "tests.integrations.vllm.engine"


def in_new_process(name, *args, **kwargs):
    """Calls a function of `engine`, or `module:function`."""
    multiprocessing.set_forkserver_preload([ENGINE])
    # An import may initialise CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(call, name, args, kwargs).result()


def call(name, args, kwargs):
    return pkgutil.resolve_name(name if ":" in name else f"{ENGINE}:{name}")(*args, **kwargs)
