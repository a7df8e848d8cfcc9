"""The compile gate over every other op. A new op joins it with its tiny call."""

import pytest
import torch

from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.small.narrow import Narrowing, launch_narrow
from tests.backends.triton.gate.checks import assert_compiles, configurations, faults_of, launches_of


@pytest.mark.parametrize(("chip", "builder"), list(configurations(lambda op: op not in ("attention", "logits"))))
def test_compiles(chip, builder, tmp_path):
    assert_compiles(chip, builder, tmp_path)


@pytest.mark.parametrize("chip", ["sm90", pytest.param("gfx942", marks=pytest.mark.chips)])
def test_narrowing_compiles(chip, tmp_path):
    values = torch.arange(3)
    (launch,) = launches_of(launch_narrow, Narrowing(values, values.int(), values.device), CHIPS[chip])
    assert faults_of(launch, chip, [], tmp_path) == []
