"""Small seeded checkpoints, and what Hugging Face's own models make of them."""

import copy
import json
from contextlib import ExitStack
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

K = 128
SHAPES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 128,
    "first_k_dense_replace": 99,  # experts would need vLLM's compiled code
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_head_dim": 128,
    "index_topk": K,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "mscale_all_dim": 1.0}
MODELS = {
    "deepseek_v32": {
        "num_hidden_layers": 2,
        "index_n_heads": 64,
        "rope_parameters": YARN | {"rope_theta": 10000.0, "mscale": 1.0},
    },
    # As in GLM-5.2, layers reuse picks: the second has no indexer, and a draft picks only in its first step.
    "glm_moe_dsa": {
        "num_hidden_layers": 3,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
        "index_topk_freq": 2,
        "index_skip_topk_offset": 1,
        "index_share_for_mtp_iteration": True,
    },
}


class Checkpoint:
    """A model with one layer for multi-token prediction (MTP). Its weights are exact in bf16."""

    def __init__(self, model_type, folder):
        torch.manual_seed(0)
        self.path, settings = str(folder), SHAPES | MODELS[model_type]
        self.model = seeded(model_type, settings)
        self.draft = seeded(model_type, settings | {"num_hidden_layers": 1})
        self.draft.lm_head = self.model.lm_head
        width = settings["hidden_size"]
        self.joining = torch.nn.ModuleDict({name: torch.nn.RMSNorm(width, 1e-6) for name in ("enorm", "hnorm")})
        self.joining["eh_proj"] = torch.nn.Linear(2 * width, width, bias=False)
        scramble(self.joining)

        self.model.save_pretrained(folder)
        extra = self.draft.model.layers[0].state_dict() | self.joining.state_dict()
        extra["shared_head.norm.weight"] = self.draft.model.norm.weight
        extra["shared_head.head.weight"] = self.model.lm_head.weight
        extra["embed_tokens.weight"] = self.model.model.embed_tokens.weight
        extra = {f"model.layers.{settings['num_hidden_layers']}.{name}": each.clone() for name, each in extra.items()}
        weights, config = folder / "model.safetensors", folder / "config.json"
        save_file({name: each.clone() for name, each in load_file(weights).items()} | extra, weights, {"format": "pt"})
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))

    @torch.no_grad()
    def logprobs(self, tokens, *, dense=False):
        """Of the token after each. `dense` turns top-k off."""
        indexers = [layer.self_attn.indexer for layer in self.model.model.layers if layer.self_attn.indexer]
        with ExitStack() as stack:
            for indexer in indexers if dense else []:
                stack.enter_context(mock.patch.object(indexer, "index_topk", len(tokens)))
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    @torch.no_grad()
    def first_draft_logprobs(self, tokens):
        """Of the token after the last, by the MTP layer."""
        tokens, join = torch.tensor([tokens]), self.joining
        hidden = self.model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        embedded = self.model.model.embed_tokens(tokens[:, 1:])
        embedded[:, 0] = 0  # as vLLM does
        inputs = join["eh_proj"](torch.cat((join["enorm"](embedded), join["hnorm"](hidden)), -1))
        return self.draft(inputs_embeds=inputs, use_cache=False).logits[0, -1].log_softmax(-1)


def seeded(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    return scramble(transformers.AutoModelForCausalLM.from_config(config).eval())


def scramble(model):
    """Norms start as the identity, which would hide a weight or a bias that is left out."""
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        parameter.copy_(parameter.bfloat16())
    return model
