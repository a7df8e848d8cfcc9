"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "sieveops"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "barred"),
    [
        ("ops/**/*.py", ["backends"]),
        ("dispatch/**/*.py", ["ops", "backends"]),
        ("backends/**/*.py", ["ops", "conformance"]),
        ("conformance/**/*.py", ["backends"]),
        ("conformance/*oracle*.py", ["ops", "_formats", "_fields", "_planes"]),
    ],
)
def test_a_layer_imports_none_that_is_barred_to_it(files, barred):
    found = {(path.name, name) for path in PACKAGE.glob(files) for name in imports_of(path)}
    assert found
    assert [each for each in found if each[1].startswith(tuple(f"sieveops.{name}" for name in barred))] == []
