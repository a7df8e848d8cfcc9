import copy
import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

import sieveops as so  # noqa: E402
from sieveops.integrations.transformers import _step, enable  # noqa: E402

SMALL = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "index_n_heads": 24,  # with few heads, many scores tie at 0, and the stock model breaks ties arbitrarily
    "index_head_dim": 16,
    "index_topk": 12,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WIDE_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "initializer_range": 0.05}
CACHE = "cache" if "cache" in inspect.signature(transformers.DeepseekV32Model.forward).parameters else "past_key_values"


def make_pair(family="deepseek", *, fp8=False, **changes):
    """A stock model, and a copy of it on sieveops."""
    torch.manual_seed(0)
    if family == "glm":
        config = transformers.GlmMoeDsaConfig(**SMALL | changes, indexer_types=["full", "shared", "full"])
    else:
        config = transformers.DeepseekV32Config(**SMALL | changes)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    return stock, enable(copy.deepcopy(stock), fp8=fp8)


def prompts(*lengths, device="cpu"):
    """Left-padded."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)


def relative_error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


@pytest.fixture(scope="module", params=["deepseek", "glm"])
def pair(request):
    return make_pair(request.param)


@pytest.fixture(scope="module")
def ours():
    return make_pair()[1]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("rows_per_chunk", [2048, 50])
def test_forward_gives_the_stock_logits(pair, use_cache, rows_per_chunk, monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", rows_per_chunk)
    tokens = prompts(70, 70)["input_ids"]
    stock, ours = (model(tokens, use_cache=use_cache).logits for model in pair)
    close(ours, stock)


def test_padding_may_lie_anywhere(pair):
    inputs = prompts(70, 41, 5)
    inputs["attention_mask"][0, 20:30] = inputs["attention_mask"][1, -9:] = 0
    stock, ours = (model(**inputs).logits[inputs["attention_mask"] == 1] for model in pair)
    close(ours, stock)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((60,), {}),
        ((62, 5, 33), {}),
        ((62, 20), {"num_beams": 3}),
        ((40, 20), {"do_sample": True, "num_return_sequences": 2}),
        ((30, 20), {"use_cache": False}),
        ((62, 30), {"prefill_chunk_size": 25}),
        ((60,), {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}),
    ],
    ids=["greedy", "left-padded", "beams", "sampled", "no-cache", "chunked-prefill", "prompt-lookup"],
)
def test_generate_gives_the_stock_tokens(pair, lengths, options):
    def generate(model):
        torch.manual_seed(2)
        return model.generate(**prompts(*lengths), max_new_tokens=10, **options)

    stock, ours = map(generate, pair)
    assert torch.equal(ours, stock)
    assert len(stock[0, -10:].unique()) > 3


def test_assisted_generation_gives_the_stock_tokens(pair):
    draft = make_pair(num_hidden_layers=1)[1]
    want = pair[0].generate(**prompts(60), max_new_tokens=10)
    assert torch.equal(pair[1].generate(**prompts(60), max_new_tokens=10, assistant_model=draft), want)


def test_the_callers_cache_fills_and_can_be_copied_cropped_and_reset(pair):
    (stock, ours), tokens = pair, prompts(80)["input_ids"]
    want, cache = stock(tokens).logits, transformers.DynamicCache()
    with torch.inference_mode():
        ours(tokens[:, :50], **{CACHE: cache})
    close(ours(tokens[:, 50:55], **{CACHE: cache}).logits, want[:, 50:55])
    twin = copy.deepcopy(cache)
    cache.crop(-15)
    close(ours(tokens[:, 40:], **{CACHE: cache}).logits, want[:, 40:])
    twin.batch_repeat_interleave(2)
    close(ours(tokens[:, 55:].repeat(2, 1), **{CACHE: twin}).logits, want[:, 55:].repeat(2, 1, 1))
    assert cache.get_seq_length() == twin.get_seq_length() == 80
    twin.reset()
    close(ours(tokens, **{CACHE: twin}).logits, want)


def test_a_failed_pass_leaves_the_cache_as_it_was(pair):
    (stock, ours), tokens = pair, prompts(80)["input_ids"]
    cache = ours(tokens[:, :50])[CACHE]
    with ours.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        ours(tokens[:, :20], **{CACHE: cache})
    close(ours(tokens[:, 50:], **{CACHE: cache}).logits, stock(tokens).logits[:, 50:])


def test_an_expansion_that_is_no_plain_linear_is_absorbed_too():
    stock, ours = make_pair()
    for layer in (*stock.model.layers, *ours.model.layers):
        layer.self_attn.kv_b_proj = torch.nn.Sequential(layer.self_attn.kv_b_proj)
    close(ours(**prompts(30)).logits, stock(**prompts(30)).logits)


def test_fp8_caches_stay_near_the_stock_logits():
    stock, ours = make_pair(fp8=True, **WIDE_ROWS, index_topk=64)
    result = ours(**prompts(100))
    assert {cache.format for cache in result[CACHE].layers[0].caches.values()} == {"fp8_ds_mla", "fp8_index"}
    assert 0 < relative_error(result.logits[:, :64], stock(**prompts(100)).logits[:, :64]) < 0.05
    assert relative_error(result.logits, stock(**prompts(100)).logits) < 0.15
    assert enable(ours)(**prompts(3))[CACHE].layers[0].caches["latent"].format == "fp32"


def test_copies_use_their_own_weights_and_checkpoints_are_unchanged(pair):
    stock, twin = pair[0], copy.deepcopy(pair[1])
    assert twin.state_dict().keys() == stock.state_dict().keys()
    twin.model.layers[0].self_attn.o_proj.weight.zero_()
    assert relative_error(twin(**prompts(20)).logits, stock(**prompts(20)).logits) > 0.1
    close(pair[1](**prompts(20)).logits, stock(**prompts(20)).logits)


def test_forward_runs_with_autograd_on_and_backward_raises(ours):
    with torch.enable_grad():
        loss = ours(**prompts(20)).logits.sum()
        with pytest.raises(RuntimeError, match="inference-only"):
            loss.backward()


def test_autocast(pair):
    with torch.autocast("cpu", torch.bfloat16):
        stock, ours = (model(**prompts(12)).logits for model in pair)
    assert relative_error(ours, stock) < 0.05


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.generate(**prompts(9), max_new_tokens=2, cache_implementation="static"), "StaticCache"),
        (lambda model: model(**prompts(9), output_attentions=True), "output_attentions"),
        (lambda model: model(prompts(4)["input_ids"], torch.ones(1, 1, 4, 4)), "padding mask"),
        (lambda model: model(prompts(4)["input_ids"], None, torch.tensor([[0, 1, 0, 1]]), use_cache=False), "packed"),
        (lambda model: model(**prompts(4), cu_seq_lens_q=torch.tensor([0, 2, 4])), "packed"),
        (lambda model: model(**prompts(4, 4), **{CACHE: model(**prompts(4))[CACHE]}), "holds 1 requests"),
        (lambda model: model(**prompts(4), **{CACHE: make_pair()[0](**prompts(4))[CACHE]}), "filled without"),
        (lambda model: make_pair()[0](prompts(4)["input_ids"], **{CACHE: model(**prompts(4))[CACHE]}), "only such"),
        (
            lambda model: model(
                prompts(1)["input_ids"], torch.tensor([[0, 1, 1]]), **{CACHE: model(**prompts(2))[CACHE]}
            ),
            "must not change",
        ),
        (lambda model: enable(model, fp8=True), "kv_lora_rank 512"),
    ],
)
def test_what_cannot_be_served_gets_a_clear_error(ours, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(ours)


def test_another_model_is_refused():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with pytest.raises(TypeError, match="deepseek_v32 or glm_moe_dsa, got GPT2Model of type gpt2"):
        enable(transformers.GPT2Model(config))


@pytest.mark.gpu
def test_generate_gives_the_stock_tokens_on_a_gpu():
    stock, ours = (model.cuda().generate(**prompts(62, 33, device="cuda"), max_new_tokens=8) for model in make_pair())
    assert torch.equal(ours, stock)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_bf16_teacher_forced_logits_agree_on_cuda_sm90(family, fp8, monkeypatch):
    sizes = {"hidden_size": 512, "num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 32}
    exact, ours = make_pair(family, fp8=fp8, **WIDE_ROWS | sizes | {"index_topk": 512, "initializer_range": 0.02})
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
