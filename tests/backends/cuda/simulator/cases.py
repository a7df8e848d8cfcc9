"""Conformance cases in the simulator."""

from functools import cache

from sieveops._conformance.cases import all_cases
from sieveops._conformance.runner import Runner
from tests.backends.cuda.simulator import simulated_h100


@cache
def _cases():
    return {case.name: case for case in all_cases()}


def kernels_that_pass(case, **options):
    """Runs the case of this name on `cuda_sm90`, and gives the sources of its launches."""
    with simulated_h100(**options) as gpu:
        outcome = Runner("cpu").run(_cases()[case], "cuda_sm90")
    assert outcome.status == "passed", outcome.details
    return [spec.source for spec in gpu.launches]
