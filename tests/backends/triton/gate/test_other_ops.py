"""The compile gate over every other op. A new op joins it with its tiny call."""

import pytest

from tests.backends.triton.gate.checks import (
    assert_compiles,
    configurations,
)


@pytest.mark.parametrize(("chip", "builder"), list(configurations(lambda op: op not in ("attention", "logits"))))
def test_compiles(chip, builder, tmp_path):
    assert_compiles(chip, builder, tmp_path)
