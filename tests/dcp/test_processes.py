import json
import subprocess
import sys

import pytest

from tests.dcp.ranks import CASES, WORLD


@pytest.fixture(scope="module")
def reports(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.dcp.ranks", str(folder)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=900)
    assert len(list(folder.glob("*.json"))) == WORLD, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(WORLD)]


@pytest.mark.parametrize("case", CASES)
def test_gloo_ranks_equal_one_device(reports, case):
    failures = [report.get(case, "an earlier case failed") for report in reports]
    assert not any(failures), "\n".join(filter(None, failures))
