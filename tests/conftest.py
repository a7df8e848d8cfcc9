import os

import pytest
import torch

import sieveops as so
from sieveops._conformance.cases import tiny_calls
from sieveops._conformance.trial import Trial
from sieveops._ops.catalog import OPS
from sieveops.dispatch import Backend, Support, backends, hookimpl, register_plugin, unregister_plugin
from sieveops.ops import localize


def pytest_collection_modifyitems(items):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    for item in items:
        if item.get_closest_marker("gpu") and capability is None:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("sm90") and capability != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def env(monkeypatch):
    """Starts with no override, and gives a function that sets variables and has them read."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        so.reload_env()

    for name in [name for name in os.environ if name.startswith("SIEVEOPS_BACKEND")]:
        monkeypatch.delenv(name)
    so.reload_env()
    yield set_variables
    monkeypatch.undo()
    so.reload_env()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def add_backend():
    """Registers a backend that logs its calls in `add_backend.log` and lets `torch` compute them."""
    plugins, reference = [], backends()["torch"]

    def add(name, ops=("topk",), answer=None, **attributes):
        def method(op):
            return lambda self, call: (add.log.append((name, op)), getattr(reference, op)(call))[1]

        members = {"name": name, "features": reference.features, **{op: method(op) for op in ops}}
        members["supports_combination"] = lambda self, combination: Support.yes(-1) if answer is None else answer
        backend = type("Logging", (Backend,), members | attributes)()
        plugins.append(type("Plugin", (), {"sieveops_backends": hookimpl(lambda self: [backend])})())
        register_plugin(plugins[-1])

    add.log = []
    yield add
    for plugin in plugins:
        unregister_plugin(plugin)


def tiny_call(op, device):
    trial = Trial("torch", torch.device(device), op)
    call = tiny_calls()[op](trial)
    return call.op, {name: value for name, value in call.arguments.items() if value is not None}


@pytest.fixture
def make_calls():
    """Gives a valid call of every op, as `{name: (function, arguments)}`: a layer's, and then conformance's."""

    def make(device="cpu", requests=2, pages_each=2):
        generator = torch.Generator().manual_seed(requests)
        rows, pages = 2 * requests, requests * pages_each

        def normal(*shape, dtype=torch.bfloat16):
            return torch.randn(shape, generator=generator).to(device, dtype)

        def shuffled(count):
            return torch.randperm(count, generator=generator, dtype=torch.int32).to(device)

        k, slots, lses = 16, shuffled(pages * 64), normal(3, rows, 8, dtype=torch.float32)
        cache, keys = (so.PagedCache.zeros(name, pages, 64, device=device) for name in ("fp8_ds_mla", "fp8_index"))
        for each in (cache, keys):
            so.store(each, normal(pages * 64, each.dim), slots)
        lengths = 64 * pages_each - 20 * (shuffled(requests) % 3)
        batch = so.Batch.causal(lengths, shuffled(pages).view(requests, -1))
        index = {"q": normal(rows, 32, 128), "weights": normal(rows, 32)}
        scoring = dict(zip(index, so.quantize_query(**index), strict=True), cache=keys, batch=batch)
        positions = torch.stack([shuffled(64 * pages_each)[:24] for _ in range(rows)])
        arguments = {
            so.store: {"cache": cache, "values": normal(5, 512), "slots": slots[:5], "rope": normal(5, 64)},
            so.gather: {"cache": cache, "slots": slots[:rows]},
            so.quantize_query: index | {"scale": 0.5},
            so.indexer_logits: scoring,
            so.topk: {"scores": normal(rows, 99), "k": k, "lengths": shuffled(rows) * 30, "return_scores": True},
            so.indexer_topk: scoring | {"k": k},
            so.sparse_attention: {
                "q": normal(rows, 8, 576),
                "cache": cache,
                "indices": positions,
                "scale": 0.07,
                "batch": batch,
                "sink": normal(8, dtype=torch.float32),
                "return_lse": True,
            },
            so.merge_partials: {"outs": normal(3, rows, 8, 64), "lses": lses},
            so.merge_topk: {
                "positions": shuffled(3 * rows * 8).view(3, rows, 8),
                "scores": lses,
                "k": k,
            },
            so.to_slots: {"positions": positions, "batch": batch, "cache": cache},
            so.window_indices: {"lengths": shuffled(rows) * 5, "window": 8},
            localize: {"positions": positions, "rank": 1, "world_size": 2, "interleave": 4},
        }
        calls = {op.__name__: (op, given) for op, given in arguments.items()}
        return calls | {name: tiny_call(name, device) for name in OPS if name not in calls}

    return make
