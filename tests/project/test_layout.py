"""Boundaries: imports run one way and never in a circle, and what is private stays so."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "sieveops").rglob("*.py")
}


@cache
def imports_of(module):
    """Every name that it imports, in functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def is_private(part):
    return part.startswith("_") and not part.startswith("__")


@pytest.mark.parametrize(
    ("layer", "barred"),
    [
        ("_data", ["_dispatch", "_ops", "backends"]),
        ("_dispatch", ["_ops", "backends"]),
        ("_ops", ["backends", "dispatch"]),
        ("backends", ["ops", "_conformance", "conformance", "dcp", "compat"]),
        ("_conformance", ["backends"]),
        ("_conformance.oracles", ["_ops", *(f"_data.{name}" for name in ("formats", "elements", "fields", "planes"))]),
    ],
)
def test_a_layer_imports_none_that_is_barred_to_it(layer, barred):
    found = {(module, name) for module in MODULES if within(module, f"sieveops.{layer}") for name in imports_of(module)}
    assert found
    assert [each for each in found if any(within(each[1], f"sieveops.{name}") for name in barred)] == []


def test_no_imports_form_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: {module_of(name) for name in imports_of(module)} - {module} for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(MODULES)


def test_a_private_name_is_imported_only_inside_its_owner():
    trespasses = []
    for module in MODULES:
        for parts in (name.split(".") for name in imports_of(module) if within(name, "sieveops")):
            owners = (".".join(parts[:depth]) for depth, part in enumerate(parts) if is_private(part))
            trespasses += [(module, ".".join(parts)) for owner in owners if not within(module, owner)]
    assert trespasses == []


def test_private_pytorch_calls_sit_in_one_module():
    def uses_them(module):
        named = re.search(
            r"\btorch(\.\w+)*\._[A-Za-z]", MODULES[module].read_text(encoding="utf-8").replace("backends.torch", "")
        )
        return named or any(
            within(name, "torch") and any(map(is_private, name.split("."))) for name in imports_of(module)
        )

    assert list(filter(uses_them, MODULES)) == ["sieveops._torch_internals"]


def test_private_triton_calls_sit_in_one_module():
    public = {"language", "jit", "constexpr_function", "cdiv", "next_power_of_2", "__version__"}

    def uses_them(module):
        nodes = ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8")))
        named = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "triton"}
        return (named | {name.split(".")[1] for name in imports_of(module) if name.startswith("triton.")}) - public

    ours = [module for module in MODULES if "triton" in MODULES[module].read_text(encoding="utf-8")]
    assert list(filter(uses_them, ours)) == ["sieveops.backends.triton.lib.internals"]


def test_triton_helpers_and_small_ops_import_no_other_op():
    """What two ops share belongs in `lib`."""
    backend = "sieveops.backends.triton"
    sharing = [module for module in MODULES if within(module, f"{backend}.lib") or within(module, f"{backend}.small")]
    imported = {name for module in sharing for name in imports_of(module) if within(name, backend)}
    assert imported and [name for name in imported if not within(name, f"{backend}.lib")] == []
