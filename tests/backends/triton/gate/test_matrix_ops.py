"""The compile gate over the logits and attention."""

import pytest

from sieveops.backends.triton import implementation
from sieveops.backends.triton.lib.chips import CHIPS
from tests.backends.triton.gate.checks import (
    assert_compiles,
    checked_call,
    configurations,
    faults_of,
    launches_of,
    scoring,
)


@pytest.mark.parametrize(("chip", "builder"), list(configurations(lambda op: op in ("attention", "logits"))))
def test_compiles(chip, builder, tmp_path):
    assert_compiles(chip, builder, tmp_path)


def test_gate_catches_a_tile_that_is_too_large_and_a_missing_opcode(tmp_path):
    _, record = checked_call(scoring(format="bf16"))
    greedy = CHIPS["sm89"]._replace(logits=CHIPS["sm89"].logits._replace(keys=512, warps=8, stages=7))
    (launch,) = launches_of(implementation("indexer_logits"), record, greedy)
    too_large, missing = faults_of(launch, "sm89", ["HGMMA"], tmp_path)
    assert too_large.endswith("bytes of shared memory")
    assert missing == "lacks HGMMA"
