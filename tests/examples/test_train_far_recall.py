import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_far_recall.py"


@pytest.mark.parametrize(
    ("steps", "context", "device"),
    [
        (72, 96, "cpu"),
        pytest.param(180, 256, "cpu", marks=pytest.mark.slow),
        pytest.param(180, 256, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_indexer_learns_to_pick_the_facts_and_the_served_model_recalls_them(steps, context, device):
    (first, *_, last), right = runpy.run_path(str(EXAMPLE))["run"](steps, context, device)
    assert first.answer_loss > 2 and last.answer_loss < 0.2
    assert first.facts_picked < 0.4 and last.facts_picked > 0.85
    assert right > 0.9
