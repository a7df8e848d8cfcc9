"""The real engine on checkpoints in the published forms: fp8 weights, Engram layers and images."""

import pytest

from tests.integrations.vllm.generation import MTP, NUM_TOKENS, ROUNDS, check_run, two_ranks
from tests.integrations.vllm.isolated import in_new_process
from tests.integrations.vllm.published_checkpoints import IMAGE
from tests.integrations.vllm.settings import CUDA_CLASS, IMAGE_TOKEN, ON_GPU, UNQUANTISED, settings_for

pytestmark = pytest.mark.slow
RANKS = [1, pytest.param(2, marks=two_ranks)]
WITH_IMAGES = {
    "language_model_only": False,
    "skip_tokenizer_init": False,
    # The usual ones are compiled code.
    "mm_encoder_attn_backend": "TORCH_SDPA",
    "mm_hasher_algorithm": "sha256",
}


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_fp8_weights(checkpoint, model_type):
    model = checkpoint(model_type, as_published=True)
    settings = UNQUANTISED | {"model_class_overrides": CUDA_CLASS}
    check_run(model, in_new_process("generate", model.path, ROUNDS, NUM_TOKENS, **settings), True)


@pytest.mark.parametrize("ranks", RANKS)
def test_v4_with_fp8_weights(checkpoint, ranks):
    model = checkpoint("deepseek_v4", as_published=True)
    settings = settings_for("deepseek_v4", speculative_config=MTP, tensor_parallel_size=ranks, **UNQUANTISED)
    check_run(model, in_new_process("generate", model.path, ROUNDS, NUM_TOKENS, **settings), True, MTP)


@pytest.mark.parametrize("ranks", RANKS)
def test_v41_with_fp8_weights_engram_layers_and_an_image(checkpoint, ranks):
    """The image reaches across the end of a chunk."""
    model, (short, long, other) = checkpoint("deepseek_v41", as_published=True), ROUNDS[0]
    rounds = [[short, long, [*other[:20], IMAGE_TOKEN, *other[20:140]]], ROUNDS[1]]
    more = {"engram_config": {"cpu_offload": ON_GPU}, "tensor_parallel_size": ranks}
    settings = settings_for("deepseek_v41", **WITH_IMAGES, **UNQUANTISED, **more)
    result = in_new_process("generate", model.path, rounds, NUM_TOKENS, image=IMAGE, **settings)
    assert result.completions[2].prompt.count(IMAGE_TOKEN) > 100
    check_run(model, result, True, quantised=False)
