import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_layer_timing.py"


@pytest.mark.parametrize("model", ["deepseek_v32", pytest.param("deepseek_v4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("flags", "last"), [(["--train"], "+ indexer loss"), pytest.param([], "sieveops, fp8", marks=pytest.mark.slow)]
)
def test_a_small_layer_is_timed_beside_the_stock_one(model, flags, last, capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--small", "--model", model, "--repeats", "1", *flags])
    times = {line[9:23].strip(): float(line[23:].split()[0]) for line in capsys.readouterr().out.splitlines()[2:]}
    assert list(times) == ["stock", "sieveops", last] and min(times.values()) > 0
