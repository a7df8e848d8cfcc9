"""The suite under pytest: `pytest --pyargs sieveops.conformance`. A declined case is skipped with its reasons.

`SIEVEOPS_BACKEND` names the backends (default: every one), `SIEVEOPS_CONFORMANCE_DEVICE` the device, and
`SIEVEOPS_CONFORMANCE_SIZE` the cases: small, quick or full.
"""

import os

import pytest

from sieveops._conformance.case import Case, Size, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.environment import backend_names, default_device, default_size, describe_environment
from sieveops._conformance.runner import Runner


def _size() -> Size:
    name = os.environ.get("SIEVEOPS_CONFORMANCE_SIZE") or default_size().name
    if name.upper() not in Size.__members__:
        raise pytest.UsageError(f"SIEVEOPS_CONFORMANCE_SIZE must be small, quick or full, got {name!r}")
    return Size[name.upper()]


@pytest.fixture(scope="module")
def runner() -> Runner:
    return Runner(os.environ.get("SIEVEOPS_CONFORMANCE_DEVICE") or default_device())


@pytest.fixture(scope="module")
def gpus(runner: Runner) -> int:
    return int(describe_environment(runner)["hardware"]["gpus"])


@pytest.mark.parametrize("backend", backend_names([os.environ.get("SIEVEOPS_BACKEND", "")], "SIEVEOPS_BACKEND"))
@pytest.mark.parametrize("case", choose(all_cases(), _size()), ids=lambda case: case.name)
def test_case(runner: Runner, gpus: int, case: Case, backend: str) -> None:
    if case.gpus > gpus:
        pytest.skip("needs a second GPU" if gpus else "needs a GPU")
    outcome = runner.run(case, backend)
    if outcome.status == "declined":
        pytest.skip(f"{backend} declines: {'; '.join(outcome.details)}")
    if outcome.status == "failed":
        pytest.fail("\n".join(outcome.details), pytrace=False)
