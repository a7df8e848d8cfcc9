"""Small seeded checkpoints of DeepSeek V4, V4.1 and GLM5Next, and what their reference models make of them."""

import copy
import json
import re
from contextlib import ExitStack
from typing import ClassVar
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.integrations.vllm.checkpoints import scramble
from tests.integrations.vllm.settings import IMAGE_TOKEN

K = 32  # pools
SHAPES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "q_lora_rank": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "max_position_embeddings": 1 << 14,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "initializer_range": 0.08,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
DEEPSEEK = SHAPES | {
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 40,  # short, so that the pools matter
    "index_topk": K,
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "topk_method": "noaux_tc",
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 512}
    | {"beta_fast": 32, "beta_slow": 1},
}
V4 = DEEPSEEK | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 0}
# A layer of each kind. The fourth finds candidates, and the fifth picks within them.
V41 = DEEPSEEK | {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 12,
    "engram_layer_ids": [],
    "num_nextn_predict_layers": 0,
    "dspark_noise_token_id": 0,
    "dtype": "float32",
}
GLM5NEXT = SHAPES | {
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense"] * 3,
    "intermediate_size": 64,
    "num_key_value_heads": 8,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_kpool": 4,
    "index_topk": 4 * K,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    # Only vLLM reads these.
    **{"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True},
    **{"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": False},
}


class TransformersCheckpoint:
    """A model with one layer for multi-token prediction (MTP). Its weights are exact in bf16."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.path, self.model, self.draft = str(folder), seed(self.build()), seed(self.build(**self.DRAFT))
        self.draft.lm_head = self.model.lm_head
        width, eps = SHAPES["hidden_size"], self.model.config.get_text_config().rms_norm_eps
        self.joining = torch.nn.ModuleDict({name: torch.nn.RMSNorm(width, eps) for name in ("enorm", "hnorm")})
        self.joining.update({name: torch.nn.Linear(n * width, width, bias=False) for name, n in self.JOINING.items()})
        draft = self.saved(self.draft, folder) | scramble(self.joining).state_dict()
        save_weights(self.saved(self.model, folder) | dict(self.as_mtp(draft)), folder)

    def saved(self, model, folder):
        model.save_pretrained(folder)
        return {self.published(name): each.clone() for name, each in load_file(folder / "model.safetensors").items()}

    def published(self, name):
        return name

    @torch.no_grad()
    def logprobs(self, tokens, *, dense=False):
        """Of the token after each. `dense` turns top-k off."""
        with ExitStack() as stack:
            for module in self.model.modules() if dense else []:
                if hasattr(module, "index_topk"):
                    stack.enter_context(mock.patch.object(module, "index_topk", 4 * len(tokens)))
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    @torch.no_grad()
    def first_draft_logprobs(self, tokens):
        """Of the token after the last, by the MTP layer."""
        tokens, decoder, streams = torch.tensor([tokens]), self.model.get_decoder(), []
        with decoder.hc_head.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs)):
            hidden = decoder(tokens[:, :-1], use_cache=False).last_hidden_state
        embedded = decoder.embed_tokens(tokens[:, 1:])
        embedded[:, 0] = 0  # as vLLM does
        joined = self.join(self.joining["enorm"](embedded), hidden, *streams)
        with self.draft.get_decoder().layers[0].register_forward_pre_hook(lambda *_: joined):
            return self.draft(tokens[:, 1:], use_cache=False).logits[0, -1].log_softmax(-1)


class V4Checkpoint(TransformersCheckpoint):
    DRAFT: ClassVar = {"num_hidden_layers": 1}
    JOINING: ClassVar = {"e_proj": 1, "h_proj": 1}
    CONFIG: ClassVar = V4

    def build(self, **changes):
        return transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**copy.deepcopy(self.CONFIG | changes)))

    def published(self, name):
        return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")

    def as_mtp(self, weights):
        for name, each in weights.items():
            if "embed" not in name:
                yield re.sub(r"^(model\.)?(layers\.0\.)?", "mtp.0.", name), each

    def join(self, embedded, hidden, streams):
        return self.joining["h_proj"](self.joining["hnorm"](streams)) + self.joining["e_proj"](embedded)[:, :, None]


class Glm5NextCheckpoint(TransformersCheckpoint):
    DRAFT: ClassVar = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]}
    JOINING: ClassVar = {"eh_proj": 2}

    def __init__(self, folder):
        super().__init__(folder)
        layer = self.draft.get_decoder().layers[0]  # it has a plain residual stream
        layer.attn_hc.forward = layer.ffn_hc.forward = lambda x: (x.new_ones(x.shape[:3]), torch.eye(2), x[:, :, 0])

    def build(self, **changes):
        tower = {"hidden_size": 16, "intermediate_size": 16, "projection_intermediate_size": 16, "depth": 1}
        tower |= {"num_heads": 2, "out_hidden_size": SHAPES["hidden_size"]}
        config = transformers.Glm5NextConfig(text_config=copy.deepcopy(GLM5NEXT | changes), vision_config=tower)
        return transformers.Glm5NextForConditionalGeneration(config)

    def as_mtp(self, weights):
        for name, each in weights.items():
            if not re.search("visual|lm_head|hc_", name):
                own = re.sub(r"^model\.language_model\.(layers\.0\.)?", "", name)
                own = re.sub("^norm", "shared_head.norm", own)
                yield f"model.language_model.layers.{GLM5NEXT['num_hidden_layers']}.{own}", each

    def join(self, embedded, hidden, streams):
        joined = self.joining["eh_proj"](torch.cat((embedded, self.joining["hnorm"](hidden)), -1))
        return joined[:, :, None].expand_as(streams)


class V41Checkpoint:
    """NeMo AutoModel's model, which rounds its caches and index queries to V4.1's own formats."""

    CONFIG: ClassVar = V41
    TOWER: ClassVar = {"num_hidden_layers": 0}
    tokenizer = None

    def __init__(self, folder):
        torch.manual_seed(0)
        self.path, self.model = str(folder), seed(self.build())
        self.save(folder)

    def build(self):
        from nemo_automodel.components.models.deepseek_v41 import model

        config = model.DeepseekV41Config(copy.deepcopy(self.CONFIG), self.TOWER, IMAGE_TOKEN, dtype="float32")
        plain = {
            "attn": "eager",
            "linear": "torch",
            "rms_norm": "torch_fp32",
            "experts": "torch",
            "dispatcher": "torch",
        }
        built = model.DeepseekV41ForCausalLM(config, backend=model.BackendConfig(**plain), tokenizer=self.tokenizer)
        for parameter in built.requires_grad_(False).parameters():
            parameter.normal_(*((1, 0.1) if parameter.ndim == 1 else (0, V41["initializer_range"])))
        return built

    def save(self, folder):
        for_images = {f"image_{name}": torch.zeros(V41["hidden_size"]) for name in ("start", "end", "newline")}
        save_weights(for_images | self.model.state_dict_adapter.to_hf(self.model.state_dict()), folder)
        config = {
            "model_type": "deepseek_v41",
            "architectures": ["DeepseekV41ForCausalLM"],
            "vision_config": self.TOWER,
        }
        (folder / "config.json").write_text(
            json.dumps(config | {"text_config": self.model.config.text_config.to_dict()})
        )

    @torch.no_grad()
    def logprobs(self, tokens, *, dense=False, candidates=True, quantised=True):
        with ExitStack() as stack:
            if not quantised:
                rounding = "nemo_automodel.components.models.deepseek_v41.attention.quantize_cache"
                stack.enter_context(mock.patch(rounding, lambda values, **_: values))
            for indexer in (each for each in self.model.modules() if hasattr(each, "uses_candidates")):
                uses_candidates = indexer.uses_candidates and candidates and not dense
                topk = len(tokens) if dense else indexer.topk
                stack.enter_context(mock.patch.multiple(indexer, topk=topk, uses_candidates=uses_candidates))
            return self.model(torch.tensor([tokens]), **self.image_inputs(tokens)).logits[0].log_softmax(-1)

    def image_inputs(self, tokens):
        return {}


CHECKPOINTS = {"deepseek_v4": V4Checkpoint, "deepseek_v41": V41Checkpoint, "glm5_next": Glm5NextCheckpoint}


def seed(model):
    """Pools' gates and biases start as zeros, which would hide their misuse. Routed experts need compiled code."""
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if re.search(r"\.experts\.down_proj", name):
            parameter.zero_()
        elif "embed_tokens" in name:
            parameter *= 12  # or a pick that rounding changes in one layer changes many in the next
        elif parameter.ndim > 1 and parameter.min() == parameter.max():
            parameter.normal_(0, 0.1 if parameter.numel() > 1e4 else 0.5)
    return scramble(model)


def save_weights(weights, folder):
    kept = {name: each.contiguous() for name, each in weights.items() if not re.search(r"\.experts\.|bias_vl", name)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
