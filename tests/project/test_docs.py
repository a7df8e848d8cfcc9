"""The docs' samples run, their commands parse, their links lead somewhere and their tables are complete."""

import argparse
import ast
import inspect
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import torch

import sieveops as so
from sieveops._data.formats import FORMATS
from sieveops._models import PUBLISHED
from sieveops._ops.catalog import OPS
from sieveops.dispatch import backends

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))]
# The other pages' samples are fragments of an engine.
RUNNABLE = [
    "README.md",
    "docs/concepts.md",
    "docs/plugins.md",
    "docs/ops.md",
    "docs/formats.md",
    "docs/backends.md",
    "docs/transformers.md",
    "docs/training.md",
]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*RUNNABLE, pytest.param("README.md", marks=pytest.mark.gpu, id="README.md-gpu")])
def test_samples_run(page):
    if "from transformers" in read(page):
        pytest.importorskip("transformers")
    namespace = {}
    try:
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec"), namespace)
    finally:
        torch.set_default_device(None)
    assert "torch" in namespace


@pytest.mark.parametrize("page", PAGES)
def test_names_and_commands_exist(page):
    for block in blocks(page, "python"):
        ast.parse(block)
    assert set(re.findall(r"\bso\.(\w+)", read(page))) <= set(so.__all__)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("sieveops "):
            _, command, *arguments = shlex.split(re.split(r" [>|] ", line)[0], comments=True)
            parser = argparse.ArgumentParser(prog=line)
            import_module(f"sieveops._cli.{command}").add_arguments(parser)
            parser.parse_args(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", read(page))):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_paths_named_exist():
    named = {path for page in PAGES for path in re.findall(r"`((?:sieveops|tests|ci|examples)/[\w./-]*)`", read(page))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_links_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []


def test_the_references_are_complete():
    signatures = " ".join("".join(blocks("docs/ops.md", "text") + blocks("docs/formats.md", "text")).split())
    public = [getattr(so, op) for op in OPS if op in so.__all__]
    for function in (*public, so.Batch, so.Batch.causal, so.PagedCache, so.PagedCache.zeros):
        bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
        assert f"{function.__name__}{inspect.Signature(bare)}" in signatures
    for page, names in (("docs/formats.md", FORMATS), ("docs/backends.md", [*PUBLISHED, *backends()])):
        assert [name for name in names if f"`{name}`" not in read(page)] == []
