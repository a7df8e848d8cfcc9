"""SGLang's whole engine on a CPU, where it has no fp8 cache, against the Hugging Face model."""

import multiprocessing
import os
import pkgutil

import pytest
import sglang.srt.models
import torch
import transformers
from sglang.srt.entrypoints.engine import Engine

from tests.integrations.sglang.models import K, small_config

NEW_TOKENS = 6
SETTINGS = {
    **{"device": "cpu", "attention_backend": "dsa", "skip_tokenizer_init": True, "log_level": "info"},
    **{"max_total_tokens": 2048, "max_running_requests": 4, "context_length": 512, "grammar_backend": "none"},
    **{"chunked_prefill_size": 128, "enable_mixed_chunk": True},
}


def generate(folder, ranks, rounds):
    # SGLang's processes are forked, so that they keep the stand-ins and need not import it all again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    models = {module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(models - {"deepseek_v2", "glm4_moe"})  # slow to import
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
    engine = Engine(model_path=str(folder), tp_size=ranks, **SETTINGS)
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    try:
        ask = {"sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 20}
        return [reply for prompts in rounds for reply in engine.generate(input_ids=prompts, **ask)]
    finally:
        engine.shutdown()


@torch.no_grad()
def errors(folder, prompts, replies, **changes):
    """Each reply's mean difference from the Hugging Face model's log-probabilities."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **changes)
    means = []
    for prompt, reply in zip(prompts, replies, strict=True):
        want = model(torch.tensor([prompt + reply["output_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        steps = reply["meta_info"]["output_top_logprobs"]
        assert len(steps) == NEW_TOKENS
        means.append(torch.tensor([got - want[i, token] for i, step in enumerate(steps) for got, token, _ in step]))
    return torch.stack(means).abs().mean(1)


def serve_and_compare(folder, kind, ranks):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(small_config(kind)).save_pretrained(folder)
    first = [torch.randint(256, (length,)).tolist() for length in (K // 2, 100, 300, 170)]
    second = [first[2][:200] + first[1]]
    replies = generate(folder, ranks, [first, second])
    prompts, cached = first + second, replies[-1]["meta_info"]["cached_tokens"]
    return errors(folder, prompts, replies).tolist(), errors(folder, prompts, replies, index_topk=512).tolist(), cached


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("kind", "ranks"), [("deepseek_v32", 2), ("glm_moe_dsa", 1)])
def test_it_follows_the_hugging_face_model(in_a_new_process, capfd, tmp_path, kind, ranks):
    sparse, dense, cached = in_a_new_process(serve_and_compare, tmp_path, kind, ranks)
    log = capfd.readouterr().err
    print(f"mean differences: {sparse}; from the model with top-k off: {dense}")
    assert "serves SGLang: indexer_topk, to_slots, sparse_attention on torch" in log
    assert cached == 192
    # The first reply stays within k, so it differs by rounding alone. In the others, fp8 index keys also swap picks.
    assert sparse[0] < 0.01
    assert all(ours < 0.5 * control for ours, control in zip(sparse[1:], dense[1:], strict=True))
