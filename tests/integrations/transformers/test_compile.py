"""An enabled model is one graph, as the stock one is."""

import pytest
import torch
import transformers

from sieveops.integrations.transformers import enable
from tests.integrations.transformers.small_models import (
    CACHE,
    FAMILIES,
    IS_OLDEST,
    close,
    gradients,
    labelled,
    make_pair,
    prompts,
    same_gradients,
)

slow = pytest.mark.slow


def whole_or_one_layer(family, **changes):
    """Tracing takes seconds a layer, so the default tests take one of one architecture."""
    whole = [pytest.param(each, {}, marks=slow, id=each) for each in FAMILIES]
    quick = pytest.param(family, changes | {"num_hidden_layers": 1}, id="one-layer")
    return pytest.mark.parametrize(("family", "changes"), [quick, *whole])


@pytest.fixture
def compile_whole():
    """`torch.compile` with `fullgraph=True`, whose graphs are counted in `.graphs`."""

    def backend(graph, inputs):
        run.graphs += 1
        return graph

    def run(model):
        return torch.compile(model, fullgraph=True, backend=backend)

    run.graphs = 0
    yield run
    torch.compiler.reset()


def traceable_pair(family, **changes):
    if IS_OLDEST and family in ("deepseek_v4", "glm5_next"):
        pytest.skip("the stock model is not one graph in this release")
    stock, ours = make_pair(family, **changes)
    for model in (stock, ours):
        model.set_experts_implementation("batched_mm")
    return stock, ours


@whole_or_one_layer("deepseek_v32", mlp_layer_types=["dense"])
def test_a_padded_prefill_with_autograd_on(family, changes, compile_whole):
    (stock, ours), inputs = traceable_pair(family, **changes), prompts(40, 25)
    with torch.enable_grad():
        result = compile_whole(ours)(**inputs)
    close(result.logits[:, -25:], stock(**inputs).logits[:, -25:])
    assert compile_whole.graphs == 1
    step = {
        "input_ids": inputs["input_ids"][:, -1:],
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1),
    }
    close(ours(**step, **{CACHE: result[CACHE]}).logits, stock(**step, **{CACHE: stock(**inputs)[CACHE]}).logits)


@whole_or_one_layer("deepseek_v4", mlp_layer_types=["moe"], layer_types=["compressed_sparse_attention"])
def test_decoding_with_a_static_cache_compiles_once(family, changes, compile_whole):
    stock, ours = traceable_pair(family, **changes)
    compiled = compile_whole(ours.__call__)
    ours.get_compiled_call = lambda _: compiled
    settings = transformers.CompileConfig()
    settings._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": settings}
    got = ours.generate(**prompts(60, 27), max_new_tokens=8, **options)
    assert torch.equal(got, stock.generate(**prompts(60, 27), max_new_tokens=8))
    assert compile_whole.graphs == 1


@slow
def test_a_growing_cache_stops_recompiling(compile_whole):
    (stock, ours), tokens = traceable_pair("glm_moe_dsa"), prompts(70)["input_ids"]
    compiled, cache = compile_whole(ours), transformers.DynamicCache()
    got = [compiled(piece, **{CACHE: cache}).logits for piece in tokens.split([60] + [1] * 10, 1)]
    close(torch.cat(got, 1), stock(tokens).logits)
    assert compile_whole.graphs <= 5


@slow
def test_a_hook_on_the_expansion_is_absorbed_or_refused_in_a_graph(compile_whole):
    stock, ours = traceable_pair("deepseek_v32")
    limit = torch.tensor(torch.inf)
    for model in (stock, ours):
        linear = model.model.layers[0].self_attn.kv_b_proj
        linear.register_forward_hook(lambda _, __, out: (2 * out).clamp(max=limit))
    compiled = compile_whole(ours)
    close(compiled(**prompts(30)).logits, stock(**prompts(30)).logits)
    limit.fill_(0.5)
    with pytest.raises(RuntimeError, match="cannot absorb"):
        compiled(**prompts(30))


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_backward_pass_over_a_cache_raises_only_when_it_runs(backend):
    (stock, ours), tokens = traceable_pair("deepseek_v32"), prompts(30)["input_ids"]
    cache = {CACHE: ours(tokens[:, :20])[CACHE]}
    with torch.enable_grad():
        logits = torch.compile(ours, fullgraph=True, backend=backend)(tokens[:, 20:], **cache).logits
        close(logits, stock(tokens).logits[:, 20:])
        with pytest.raises(RuntimeError, match="continues a cache"):
            logits.sum().backward()


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("grad")
def test_a_compiled_training_pass_gives_the_eager_gradients(family):
    ours, inputs = enable(traceable_pair(family)[1].train(), indexer_loss=1), labelled(prompts(30, 21))
    want = gradients(ours, inputs)
    ours.compile(fullgraph=True, backend="aot_eager")
    same_gradients(gradients(ours, inputs), want)
    torch.compiler.reset()
