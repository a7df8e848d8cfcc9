import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[2] / "examples" / "deepseek_v32_layer.py"


@pytest.mark.parametrize(
    ("context", "small", "device", "backend"),
    [
        (700, True, "cpu", "torch"),
        pytest.param(8192, False, "cuda", "cuda_sm90", marks=[pytest.mark.gpu, pytest.mark.sm90]),
    ],
)
def test_decoding_on_fp8_caches_agrees_with_the_stock_layer(context, small, device, backend):
    outcome = runpy.run_path(str(EXAMPLE))["decode"](context, small, device)
    assert outcome.shared_picks >= 0.95
    assert outcome.output_error <= 0.04
    assert set(outcome.backends.values()) == {backend}
