"""Whatever wraps a module gives the stock model's result or a clear refusal, before `enable` or after it."""

import copy

import pytest
import torch
from torch import nn

from sieveops.integrations.transformers import _step, disable, enable
from tests.integrations.transformers.small_models import (
    FAMILIES,
    attention_modules,
    close,
    make_pair,
    prompts,
    relative_error,
    shared_pair,
)

INPUTS = {"input_ids": prompts(30, 30)["input_ids"]}
BYPASSED = ("indexer", "compressor", "scorer", "softmax_scaling")


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(_step, "_ROWS_PER_CHUNK", 25)


def copies(family="deepseek_v32"):
    return [copy.deepcopy(model) for model in shared_pair(family)]


def uneven(tensor):
    """Scales each entry by its place along every axis, so a module that is called in another shape shows."""
    ramps = torch.meshgrid([torch.linspace(0, 1, size) for size in tensor.shape], indexing="ij")
    return tensor * (0.6 + sum(ramp * (0.5 - 0.1 * axis) for axis, ramp in enumerate(ramps)))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Fp8Linear(nn.Linear):
    """Rounds its weight and its input, as transformers' own does on a GPU."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.weight = nn.Parameter((linear.weight * 100).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() @ self.weight.float().T * scale / 100


def patch_forward(module):
    stock = module.forward
    module.forward = lambda *args, **kwargs: stock(*args, **kwargs) * 0.5


def set_bias(linear):
    linear.bias = nn.Parameter(torch.ones(linear.out_features))


LINEAR = {
    "hook": lambda module: module.register_forward_hook(lambda _, __, out: out * 2),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: args[0].flip(-1)),
    "patched-forward": patch_forward,
    "parametrization": lambda module: nn.utils.parametrize.register_parametrization(module, "weight", Doubled()),
}
NOT_LINEAR = {
    "tanh": lambda module: module.register_forward_hook(lambda _, __, out: out.tanh()),
    "offset": lambda module: module.register_forward_hook(lambda _, __, out: out + 0.1),
    "by-position": lambda module: module.register_forward_hook(lambda _, __, out: uneven(out)),
    "only-large-inputs": lambda module: module.register_forward_pre_hook(lambda _, args: args[0].clamp(-2, 2)),
    "bias": set_bias,
}


@pytest.mark.parametrize("name", ["kv_b_proj", "kv_a_layernorm"])
@pytest.mark.parametrize("change", LINEAR)
def test_a_changed_module_that_we_fold_into_an_op(name, change):
    stock, after = copies()
    before = copy.deepcopy(stock)
    for model in (stock, before, after):
        LINEAR[change](model.model.layers[1].self_attn.get_submodule(name))
    want = stock(**INPUTS).logits
    assert relative_error(shared_pair("deepseek_v32")[0](**INPUTS).logits, want) > 0.02
    close(after(**INPUTS).logits, want)
    close(enable(before)(**INPUTS).logits, want)


@pytest.mark.parametrize("change", NOT_LINEAR)
def test_an_expansion_that_is_no_matrix_is_refused(change):
    ours = copies()[1]
    NOT_LINEAR[change](ours.model.layers[1].self_attn.kv_b_proj)
    with pytest.raises(ValueError, match=r"layer 1's kv_b_proj.*cannot absorb"):
        ours(**INPUTS)


@pytest.mark.parametrize("family", ["dots3_note", "mistral_large4"])
def test_an_expansion_inside_another_module_is_absorbed(family):
    stock, ours = copies(family)
    for attention in (*attention_modules(stock), *attention_modules(ours)):
        attention.kv_b_proj = nn.Sequential(attention.kv_b_proj)
    inputs = prompts(30, 9)
    close(ours(**inputs).logits[:, -9:], stock(**inputs).logits[:, -9:])


def test_a_quantised_expansion_is_absorbed_without_rounding_its_input():
    stock, ours = copies()
    for exact, attention in zip(attention_modules(stock), attention_modules(ours), strict=True):
        attention.kv_b_proj = Fp8Linear(attention.kv_b_proj)
        exact.kv_b_proj.weight.copy_(attention.kv_b_proj.weight.float() / 100)
    close(ours(**INPUTS).logits, stock(**INPUTS).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_other_module_is_called_as_the_stock_model_calls_it(family):
    stock, ours = copies(family)
    for attention in (*attention_modules(stock), *attention_modules(ours)):
        for name, module in list(attention.named_modules())[1:]:
            if not name.endswith((*BYPASSED, "kv_b_proj", "rotary_emb")):
                module.register_forward_hook(lambda _, __, out: uneven(out))
    inputs = {"input_ids": prompts(32, 32)["input_ids"]}  # whole pools, of which releases then norm as many
    close(ours(**inputs).logits, stock(**inputs).logits)


def test_a_hook_on_all_modules():
    stock, ours = shared_pair("deepseek_v32")
    with nn.modules.module.register_module_forward_hook(
        lambda each, _, out: out * 0.8 if hasattr(each, "weight") else None
    ):
        close(ours(**INPUTS).logits, stock(**INPUTS).logits)


@pytest.mark.parametrize("family", ["mistral_large4", "deepseek_v4"])
def test_a_hook_on_a_module_that_we_replace_is_refused(family):
    ours = shared_pair(family)[1]
    modules = {name.rpartition("attn.")[2]: each for name, each in ours.named_modules() if name.endswith(BYPASSED)}
    assert len(modules) == 3
    for module in modules.values():
        with module.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="would bypass"):
            ours(**INPUTS)


def test_an_attention_with_its_own_forward_pass_is_refused():
    stock, ours = copies()
    for model in (stock, ours):
        patch_forward(model.model.layers[2].self_attn)
    with pytest.raises(TypeError, match="layer 2's attention has a forward pass of its own"):
        enable(stock)
    assert "forward" not in vars(stock.model.layers[0].self_attn)
    with pytest.raises(ValueError, match="patched after enable"):
        disable(ours)


@pytest.mark.parametrize("name", ["layers.1", "layers.1.self_attn"])
def test_a_layer_inside_another_module(name):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    stock, after = copies()
    for model in (stock.model, after.model):
        model.set_submodule(name, Wrapper(model.get_submodule(name)))
    for ours in (after, enable(copy.deepcopy(stock))):
        close(ours(**INPUTS).logits, stock(**INPUTS).logits)


def test_an_attention_that_was_replaced_needs_enable_again():
    stock, ours = copies()
    ours.model.layers[1].self_attn = copy.deepcopy(stock.model.layers[1].self_attn)
    with pytest.raises(ValueError, match="call that again"):
        ours(**INPUTS)
    close(enable(ours)(**INPUTS).logits, stock(**INPUTS).logits)


@pytest.mark.parametrize(
    "targets", [["q_b_proj"], ["kv_b_proj"], r".*self_attn\..*(proj|mqa|wq_b|wk)"], ids=["query", "expansion", "all"]
)
def test_peft_adapters_chosen_for_each_request(targets):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(4)
        config = peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config, "one")
        model.add_adapter("two", copy.deepcopy(config))
        return model.eval()

    stock, after = map(adapted, copies())
    inputs, names = prompts(30, 30, 30), ["two", "__base__", "one"]
    want = stock(**inputs, adapter_names=names).logits
    assert relative_error(stock(**inputs).logits, want) > 0.02
    close(after(**inputs).logits, stock(**inputs).logits)
    for ours in (after, enable(copy.deepcopy(stock))):
        close(ours(**inputs, adapter_names=names).logits, want)
    stock, ours = (each.generate(**prompts(14, 9, 5), adapter_names=names, max_new_tokens=3) for each in (stock, after))
    assert torch.equal(ours, stock)


@pytest.mark.parametrize("family", ["hy_v4", "glm5_next", "deepseek_v4"])
@pytest.mark.parametrize("is_enabled_first", [False, True])
def test_weights_that_accelerate_has_offloaded(family, is_enabled_first):
    accelerate = pytest.importorskip("accelerate")
    stock, ours = shared_pair(family)[0], copies(family)[is_enabled_first]
    for attention in attention_modules(ours):
        accelerate.cpu_offload(attention, torch.device("cpu"))
    close(enable(ours)(**INPUTS).logits, stock(**INPUTS).logits)
    assert not any("sieveops" in repr(each._old_forward) for each in attention_modules(disable(ours)))


def test_copies_use_their_own_weights_and_checkpoints_are_unchanged():
    stock, ours = make_pair()
    twin = copy.deepcopy(ours)
    assert twin.state_dict().keys() == stock.state_dict().keys()
    twin.model.norm.weight.neg_()
    twin.model.layers[0].self_attn.o_proj.weight.zero_()
    assert relative_error(twin(**INPUTS).logits, -stock(**INPUTS).logits) > 0.1
    close(twin(**INPUTS).logits, disable(copy.deepcopy(twin))(**INPUTS).logits)
    close(ours(**INPUTS).logits, stock(**INPUTS).logits)
