"""The compile gate over `cuda_sm100`'s Triton kernels."""

import pytest

from sieveops._data.elements import E4M3
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops.backends.cuda.sm100 import attention, attention_kernel, logits, logits_kernel
from sieveops.backends.triton.lib.chips import chip_for
from tests.backends.triton.gate.checks import (
    checked_call,
    configurations,
    faults_of,
    launches_of,
)

BLACKWELL = {
    "indexer_logits": (logits, logits_kernel.indexer_logits),
    "sparse_attention": (attention, attention_kernel.sparse_attention),
}


def blackwell_configurations():
    for each in configurations(lambda op: op in ("attention", "logits"), ("sm100", "sm103"), ("sm100",)):
        chip, builder = each.values
        contract, record = checked_call(builder)
        if not BLACKWELL[contract.name][0].objections(contract.combination(record, KNOWN_HARDWARE[chip])):
            yield each


@pytest.mark.parametrize(("chip", "builder"), list(blackwell_configurations()))
def test_blackwell_kernel(chip, builder, tmp_path):
    """Each must use TMA, and tcgen05 on tiles of 128 rows."""
    contract, record = checked_call(builder)
    launch = launches_of(BLACKWELL[contract.name][1], record, chip_for(chip))[0]
    is_fp8 = record.q.dtype == E4M3 and not launch.constants[0].group
    assert faults_of(launch, chip, ["UTMALDG", "UTCQMMA" if is_fp8 else "UTCHMMA"], tmp_path) == []
    tiles = launch.compile(chip).asm["ttgir"]
    assert "blockM = 128" in tiles
