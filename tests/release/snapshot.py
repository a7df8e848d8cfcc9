"""Writes what a release promises to keep: `PYTHONPATH=CHECKOUT python tests/release/snapshot.py tests/release/vN`.

It uses only public names, so that it runs against a checkout of any release. v1 is commit 2978d8e.
"""

import argparse
import dataclasses
import inspect
import pickle
import re
import sys
from importlib import import_module
from json import dumps
from pathlib import Path
from runpy import run_module
from unittest import mock

import torch

import sieveops as so
from sieveops.ops import localize

FORMATS = (
    *("bf16", "fp16", "fp32", "bf16_split", "fp16_split", "fp8", "fp8_ds_mla", "fp8_ds_mla_nope", "fp8_ds_v4"),
    *("fp8_ascend_mla", "int8_ascend_mla", "fp8_index", "fp8_index_ue8m0", "fp8_index_split", "int8_index_split"),
)
ANY_WIDTH = ("bf16", "fp16", "fp32", "fp8")
MODULES = (
    *("", ".dcp", ".speculative", ".dispatch", ".ops", ".compat.deep_gemm", ".compat.flash_mla"),
    *(".conformance.oracle", ".conformance.compare", ".integrations.transformers"),
)
COMMANDS = ("demo", "info", "explain", "conformance", "bench", "warmup")


def command(*words):
    with mock.patch.object(sys, "argv", ["sieveops", *words]):
        try:
            run_module("sieveops", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code


def parameters_of(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members_of(path, value):
    """A public name with its parameters, if it takes any, and a class's public members."""
    if not inspect.isclass(value):
        yield path, parameters_of(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
        return
    yield path, None if issubclass(value, Exception) else parameters_of(value)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for name in [*vars(value), *fields]:
        if not name.startswith("_") and hasattr(value, name) and not inspect.isclass(getattr(value, name)):
            yield from members_of(f"{path}.{name}", getattr(value, name))


def public_names():
    for suffix in MODULES:
        module = import_module(f"sieveops{suffix}")
        own = (
            name
            for name, value in vars(module).items()
            if not name.startswith("_") and getattr(value, "__module__", "").startswith("sieveops")
        )
        for name in getattr(module, "__all__", own):
            value = getattr(module, name)
            if hasattr(module, "__all__") or suffix == ".ops" or not is_borrowed(module, name, value):
                yield from members_of(f"{module.__name__}:{name}", value)


def is_borrowed(module, name, value):
    """Whether a module with no `__all__` only imported the name for its own use."""
    return value.__module__ != module.__name__ and f"import {name} as {name}" not in inspect.getsource(module)


def flags_of(name):
    """Each flag of a command, with its choices."""
    parsers = []
    with mock.patch.object(argparse.ArgumentParser, "print_help", lambda parser, *_: parsers.append(parser)):
        command(name, "--help")
    return {
        flag: list(action.choices or ())
        for action in parsers[0]._actions
        for flag in action.option_strings or [action.dest]
    }


def variables():
    sources = (path.read_text(encoding="utf-8") for path in Path(so.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r'"(SIEVEOPS_[A-Z0-9_]+)"', text)})


def interface():
    return {
        "names": dict(public_names()),
        "flags": {name: flags_of(name) for name in COMMANDS},
        "variables": variables(),
    }


def filled(format, generator):
    cache = so.PagedCache.zeros(format, 2, 2, dim=24 if format in ANY_WIDTH else None)
    values = torch.randn(3, cache.dim, generator=generator) * torch.tensor([[1e-3], [1], [90]])
    stored = {"values": values.bfloat16(), "slots": torch.tensor([3, 0, 2])}
    so.store(cache, **stored)
    return {**stored, "planes": cache.planes, "rows": so.gather(cache, torch.arange(4), dtype=torch.float32)}


class EveryOp(torch.nn.Module):
    def forward(self, cache, index_cache, batch, values, keys, slots, q, index_q, weights):
        so.store(cache, values[:, :512], slots, rope=values[:, 512:])
        so.store(index_cache, keys, slots)
        scoring = (*so.quantize_query(index_q, weights, scale=0.5), index_cache, batch)
        logits = so.indexer_logits(*scoring)
        picks, scores = so.topk(logits, 3, return_scores=True)
        positions = so.indexer_topk(*scoring, 3)
        window = {"extra_cache": cache, "extra_indices": so.window_indices(batch.lengths, 2), "extra_batch": batch}
        out, lse = so.sparse_attention(q, cache, positions, 0.1, batch=batch, return_lse=True, **window)
        return (
            so.gather(cache, so.to_slots(positions, batch, cache)),
            *so.merge_partials(torch.stack([out, -2 * out]), torch.stack([lse, lse - 1])),
            *so.merge_topk(picks[None], scores[None], 2),
            *localize(positions, 1, 2, 1),
        )


def program_inputs(generator):
    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16()

    caches = (so.PagedCache.zeros(format, 4, 2) for format in ("fp8_ds_mla", "fp8_index"))
    batch = so.Batch.causal(torch.tensor([4, 3]).int(), torch.tensor([[2, 0], [1, 3]]).int())
    rows = (normal(8, 576), normal(8, 128), torch.arange(8))
    return (*caches, batch, *rows, normal(2, 2, 576), normal(2, 4, 128), normal(2, 4))


def write(folder):
    generator = torch.Generator().manual_seed(0)
    caches = {format: filled(format, generator) for format in FORMATS}
    torch.save(caches, folder / "caches.pt")

    table, bounds = torch.tensor([[1, 0]]).int(), torch.tensor([0, 2]).int()
    objects = {
        "cache": so.PagedCache("fp8_ds_v4", caches["fp8_ds_v4"]["planes"][0].view(2, -1), page_size=2),
        "causal": so.Batch.causal(torch.tensor([8]), table, cu_seqlens_q=bounds, compress_ratio=2, max_length=4),
        "packed": so.Batch(torch.tensor([2, 3]), starts=torch.tensor([1, 0])),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    torch.save(objects, folder / "objects.pt")

    inputs = program_inputs(generator)
    program = torch.export.export(EveryOp(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of the machine that exported
    torch.export.save(program, folder / "program.pt2")
    torch.save(EveryOp()(*inputs), folder / "program-results.pt")

    command("bench", "--device", "cpu", "--rows", "topk-*", "step-*", "--json", str(folder / "bench.json"))
    cases = ("--case", "by_heart", "--backend", "torch", "--device", "cpu")
    command("conformance", *cases, "--report", str(folder / "conformance.json"))
    names = interface()
    lines = ",\n".join(f"  {dumps(name)}: {dumps(value)}" for name, value in names.pop("names").items())
    rest = "".join(f",\n {dumps(key)}: {dumps(value)}" for key, value in names.items())
    (folder / "interface.json").write_text(f'{{"names": {{\n{lines}}}{rest}}}\n')


if __name__ == "__main__":
    write(Path(sys.argv[1]))
