"""A program written against an earlier release still runs: its names, arguments, flags and variables remain."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import torch

import sieveops as so
from tests.release import snapshot

OPTIONAL_KINDS = ("VAR_POSITIONAL", "VAR_KEYWORD")


@cache
def promised(release):
    return json.loads((release / "interface.json").read_bytes())


def breaks(old, new):
    """The ways in which a call that fits the old parameters could fail on the new ones, or mean something else."""
    by_name = {each[0]: (place, *each[1:]) for place, each in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        if kind != "KEYWORD_ONLY" and (new_kind != kind or (new_place != place and kind != "VAR_KEYWORD")):
            yield f"{name} has moved"
        if default is not None and new_default != default:
            yield f"{name} has the default {new_default}, not {default}"
    for name, (_, kind, default) in by_name.items():
        if default is None and kind not in OPTIONAL_KINDS:
            yield f"{name} is new and required"


def test_public_names_keep_their_parameters(release):
    faults = []
    for path, old in promised(release)["names"].items():
        module, name = path.split(":")
        value = attrgetter(name)(import_module(module))
        faults += [f"{path}: {fault}" for fault in (breaks(old, snapshot.parameters_of(value)) if old else ())]
    assert faults == []


def test_each_kind_of_break_is_noticed():
    old = snapshot.parameters_of(lambda a, b, *, c=1, d=2: None)
    assert list(breaks(old, snapshot.parameters_of(lambda a, b, e=0, *, d=2, c=1: None))) == []
    assert list(breaks(old, snapshot.parameters_of(lambda b, a, *, c=3, e: None))) == [
        *("a has moved", "b has moved", "c has the default 3, not 1", "d is gone", "e is new and required")
    ]


def test_flags_and_their_choices_remain(release):
    for command, old in promised(release)["flags"].items():
        new = snapshot.flags_of(command)
        for flag, choices in old.items():
            assert not new[flag] or set(choices) <= set(new[flag]), (command, flag)


def test_variables_are_still_read(release):
    assert set(promised(release)["variables"]) <= set(snapshot.variables())


def test_schemas_grow_only_at_the_end_and_with_defaults(release):
    for line in (release / "schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.sieveops, old.name.partition("::")[2]).default._schema
        assert re.sub(r"=[^,)]*", "", str(new)).startswith(line.removesuffix(") -> ()"))
        assert all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])


WITH_A_NEW_KEYWORD = """
import sys, pytest, torch, sieveops as so
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._ops.explain import explain_on

scores = torch.zeros(2, 9)
for hardware in KNOWN_HARDWARE.values():
    assert explain_on(hardware, so.topk, (scores, 3), {}).backend
    refusal = explain_on(hardware, so.topk, (scores, 3), {"stride": 2})
    reasons = {reason for each in refusal.candidates for reason in each.reasons}
    assert reasons == {"does not declare the feature stride", "does not implement topk"}, refusal
so.topk(scores, 3)
with pytest.raises(so.UnsupportedError, match="feature stride"):
    so.topk(scores, 3, stride=2)

program = torch.export.load(f"{sys.argv[1]}/program.pt2")
results = program.module()(*program.example_inputs[0])
torch.testing.assert_close(results, torch.load(f"{sys.argv[1]}/program-results.pt"))
"""


def test_a_new_keyword_is_declined_by_every_backend_and_old_exports_still_load(release, tmp_path):
    """It follows the recipe of docs/development.md, in a copy of the package."""
    shutil.copytree(Path(so.__file__).parent, tmp_path / "sieveops")
    source = tmp_path / "sieveops/_ops/topk.py"
    text = source.read_text(encoding="utf-8")
    for old, new in (
        ("\n\n\ndef topk(", "\n    stride: int = 1\n\n\ndef topk("),
        ("    backend: str | None = None,\n", "    backend: str | None = None,\n    stride: int = 1,\n"),
        ("call = TopkCall(", "call = TopkCall(stride=stride, "),
    ):
        assert text.count(old) == 1
        text = text.replace(old, new)
    source.write_text(text, encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WITH_A_NEW_KEYWORD, release], cwd=tmp_path, env=environment, check=True)
