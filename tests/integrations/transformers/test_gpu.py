import copy

import pytest
import torch
import transformers

import sieveops as so
from sieveops.integrations.transformers import enable
from tests.integrations.transformers.small_models import (
    CACHE,
    FAMILIES,
    IS_OLDEST,
    checkpointed,
    gradients,
    labelled,
    make_pair,
    prompts,
    relative_error,
)

pytestmark = pytest.mark.gpu

FULL_ROWS = {"hidden_size": 512, "num_attention_heads": 16, "index_n_heads": 32, "index_head_dim": 128}
FULL_ROWS |= {"index_topk": 512, "initializer_range": 0.02, "qk_rope_head_dim": 64}
FULL_MLA = FULL_ROWS | {"num_key_value_heads": 16, "kv_lora_rank": 512}
FULL = {
    "deepseek_v32": FULL_MLA,
    "glm_moe_dsa": FULL_MLA,
    "hy_v4": FULL_MLA,
    "axk2": FULL_MLA | {"kv_lora_rank": 128, "qk_rope_head_dim": 32, "index_n_heads": 16},
    "mistral_large4": FULL_MLA,
    "dots3_note": FULL_MLA | {"head_dim": 76, "sliding_window": 513, "swa_kv_lora_rank": 1024, "swa_head_dim": 78},
    "glm5_next": FULL_MLA | {"qk_rope_head_dim": 0},
    "deepseek_v4": FULL_ROWS | {"head_dim": 512, "index_topk": 128, "sliding_window": 128},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_stock_tokens(family):
    inputs = prompts(62, 62 if family == "deepseek_v4" else 33, device="cuda")
    stock, ours = (model.cuda().generate(**inputs, max_new_tokens=8) for model in make_pair(family))
    assert torch.equal(ours, stock)


@pytest.mark.parametrize(
    ("family", "prefill_chunk_size"),
    [("glm_moe_dsa", None), ("glm_moe_dsa", 31), ("glm5_next", None), ("deepseek_v4", 31)],
)
def test_generate_with_a_static_cache_replays_cuda_graphs(family, prefill_chunk_size):
    if IS_OLDEST and family == "deepseek_v4":
        pytest.skip("this release has no static cache for V4")
    (stock, ours), inputs = (model.cuda() for model in make_pair(family)), prompts(62, 33, device="cuda")
    ours.set_experts_implementation("batched_mm")  # in fp32, the grouped experts read their sizes on the host
    settings = transformers.CompileConfig(backend="cudagraphs", mode=None)
    options = {"cache_implementation": "static", "compile_config": settings, "prefill_chunk_size": prefill_chunk_size}
    assert torch.equal(ours.generate(**inputs, max_new_tokens=8, **options), stock.generate(**inputs, max_new_tokens=8))
    torch.compiler.reset()


@pytest.mark.sm90
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FULL)
def test_bf16_teacher_forced_logits_agree_on_cuda_sm90(family, fp8, monkeypatch):
    shapes = FULL_MLA if fp8 and family == "axk2" else FULL[family]  # no fp8 format has its own width
    exact, ours = make_pair(family, fp8=fp8, **shapes)
    stock, ours = copy.deepcopy(exact).to("cuda", torch.bfloat16), ours.to("cuda", torch.bfloat16)
    backends = {}
    for op in (so.store, so.indexer_topk, so.sparse_attention):

        def recorded(*args, op=op, **kwargs):
            backends.setdefault(op.__name__, set()).add(so.explain(op, *args, **kwargs).backend)
            return op(*args, **kwargs)

        monkeypatch.setattr(so, op.__name__, recorded)

    tokens, cache = prompts(1500, 1500, device="cuda")["input_ids"], transformers.DynamicCache()
    got = torch.cat([ours(piece, **{CACHE: cache}).logits for piece in tokens.split([1496, 1, 1, 2], 1)], 1)
    want = exact.cuda()(tokens).logits
    # bf16 changes a few picks in the stock model too, so its own distance from fp32 is the yardstick.
    bound = (4 if fp8 else 1.5) * relative_error(stock(tokens).logits, want)
    assert relative_error(got, want) < bound
    assert relative_error(got[:, -4:], want[:, -4:]) < 1.5 * bound
    assert backends["store"] == backends["sparse_attention"] == {"cuda_sm90"}
    if fp8:
        assert backends["indexer_topk"] == {"cuda_sm90"}


@pytest.mark.parametrize("family", FULL)
@pytest.mark.usefixtures("grad")
def test_bf16_training_computes_what_serving_does_with_gradients_as_good_as_the_stock_models(family):
    (exact, ours), inputs = make_pair(family, **FULL[family]), labelled(prompts(700, 700, device="cuda"))
    stock, ours = copy.deepcopy(exact).to("cuda", torch.bfloat16), ours.to("cuda", torch.bfloat16)
    with torch.no_grad():
        served = ours(**inputs).logits
    ours = checkpointed(enable(ours, indexer_loss=1).train())
    assert torch.equal(ours(**inputs).logits, served)
    found = [gradients(model.cuda().train(), inputs) for model in (ours, stock, exact)]
    got, rounded, want = (torch.cat([each[name].flatten() for name in found[2]]) for each in found)
    assert relative_error(got, want) < 1.5 * relative_error(rounded, want)
    assert all(each.isfinite().all() and each.any() for name, each in found[0].items() if "indexer" in name)
