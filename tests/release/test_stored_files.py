"""What users stored with an earlier release opens whole."""

import json
import pickle

import pytest
import torch

import sieveops as so
from sieveops._cli import main
from sieveops._conformance.cases import all_cases
from sieveops.conformance import compare

ALL_SLOTS = torch.arange(4)


def test_caches_read_the_same_and_are_written_the_same(release):
    for format, saved in torch.load(release / "caches.pt").items():
        cache = so.PagedCache(format, *saved["planes"])
        compare.same_bits(so.gather(cache, ALL_SLOTS, dtype=torch.float32), saved["rows"], format)
        fresh = so.PagedCache.zeros(format, 2, 2, dim=cache.dim)
        so.store(fresh, saved["values"], saved["slots"])
        for ours, theirs in zip(fresh.planes, cache.planes, strict=True):
            compare.same_bits(ours, theirs, format)


@pytest.mark.parametrize("name", ["objects.pickle", "objects.pt"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_pickled_caches_and_batches(release, tmp_path, name, saved_again):
    objects = torch.load(release / name) if name.endswith(".pt") else pickle.loads((release / name).read_bytes())
    if saved_again:
        torch.save(objects, tmp_path / "again.pt")
        objects = torch.load(tmp_path / "again.pt", weights_only=True)
    cache, positions = objects["cache"], ALL_SLOTS.expand(2, 4)
    rows = torch.load(release / "caches.pt")["fp8_ds_v4"]["rows"]
    compare.same_bits(so.gather(cache, ALL_SLOTS, dtype=torch.float32), rows)
    assert so.to_slots(positions, objects["causal"], cache).tolist() == [[2, 3, 0, -1], [2, 3, 0, 1]]
    assert so.to_slots(positions, objects["packed"], cache).tolist() == [[1, 2, -1, -1], [0, 1, 2, -1]]


def test_the_exported_program_gives_the_same_results(release):
    program = torch.export.load(release / "program.pt2")
    used = {node.target._schema.name for node in program.graph.nodes if "sieveops" in str(node.target)}
    assert used == {line.partition("(")[0] for line in (release / "schemas.txt").read_text().splitlines()}
    results = program.module()(*program.example_inputs[0])
    torch.testing.assert_close(results, torch.load(release / "program-results.pt"))


def test_a_benchmark_file_loads_and_keeps_its_values(release, tmp_path, capsys):
    assert main(["bench", "--load", str(release / "bench.json"), "--json", str(tmp_path / "again.json")]) == 0
    old, new = (json.loads(path.read_bytes()) for path in (release / "bench.json", tmp_path / "again.json"))
    printed = capsys.readouterr().out
    for before, after in zip(old.pop("rows"), new.pop("rows"), strict=True):
        assert before.items() <= after.items()
        assert before["name"] in printed
    assert old.items() <= new.items()


def test_a_conformance_report_keeps_its_keys_and_its_cases(release, tmp_path):
    old = json.loads((release / "conformance.json").read_bytes())
    assert {each["case"] for each in old["results"]} <= {case.name for case in all_cases()}
    cases = [f"--case={each['case']}" for each in old["results"]]
    assert main(["conformance", *cases, "--backend=torch", "--device=cpu", f"--report={tmp_path / 'new.json'}"]) == 0
    new = json.loads((tmp_path / "new.json").read_bytes())
    assert all(type(new[key]) is type(value) for key, value in old.items())
    assert new["totals"] == old["totals"]
    assert old["results"][0].keys() <= new["results"][0].keys()
