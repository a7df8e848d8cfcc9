"""The small checkpoints with what the published ones add: fp8 weights, and V4.1's Engram layers and vision tower."""

import json
import re
from functools import partial
from typing import ClassVar

import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.integrations.vllm.checkpoints import Checkpoint
from tests.integrations.vllm.pooled_checkpoints import V4, V41, V4Checkpoint, V41Checkpoint
from tests.integrations.vllm.settings import IMAGE_TOKEN

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LARGEST_SCALE = 2**-5
IMAGE = Image.frombytes("RGB", (48, 40), bytes(byte * byte % 251 for byte in range(48 * 40 * 3)))
VOCABULARY = IMAGE_TOKEN + 8


class V4InWholeBlocks(V4Checkpoint):
    CONFIG: ClassVar = V4 | {"q_lora_rank": 128, "o_lora_rank": 128, "moe_intermediate_size": 256}


class WholeV41(V41Checkpoint):
    CONFIG: ClassVar = V41 | {
        "vocab_size": VOCABULARY,
        "engram_layer_ids": [1],
        "engram_num_embeddings": [768],
        "engram_vocab_size": 100,
        "engram_n_heads": 2,
        "engram_head_dim": 32,
        "engram_compressed_vocab_size": VOCABULARY,
    }
    TOWER: ClassVar = {
        **{"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32},
        **{"patch_size": 2, "downsample_ratio": 2, "min_pixels": 16, "max_image_tokens": 200},
    }

    def __init__(self, folder):
        words = {f"word{number}": number for number in range(VOCABULARY) if number != IMAGE_TOKEN}
        words["<\uff5cdeepseek_image\uff5c>"] = IMAGE_TOKEN
        by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_word)
        self.tokenizer.save_pretrained(folder)
        super().__init__(folder)

    def image_inputs(self, tokens):
        from nemo_automodel.components.models.deepseek_v41 import processing

        is_image = torch.tensor([tokens]) == IMAGE_TOKEN
        if not is_image.any():
            return {}
        patches, grid = processing._preprocess_image(IMAGE, self.model.config.vision_config)
        rows = ([processing.IMAGE] * grid.llm_width + [processing.IMAGE_NEW_LINE]) * grid.llm_height
        roles = torch.tensor([processing.IMAGE_START, *rows, processing.IMAGE_END])
        return {
            "pixel_values": patches,
            "image_grid_hws": torch.tensor([[grid.vit_height, grid.vit_width]]),
            "vision_token_types": torch.full(is_image.shape, -1).masked_scatter(is_image, roles),
        }


def in_fp8(make, quantised, block, scale_name, scale_dtype, folder):
    """Rounds every matrix, in the reference too, so that the `quantised` ones lose nothing in fp8."""
    checkpoint, weights, config = make(folder), folder / "model.safetensors", folder / "config.json"
    saved = {name: each.clone() for name, each in load_file(weights).items()}
    modules = [each for each in vars(checkpoint).values() if isinstance(each, torch.nn.Module)]
    for each in (*saved.values(), *torch.nn.ModuleList(modules).parameters()):
        if each.ndim > 1 and each.is_floating_point():
            each.copy_((each / LARGEST_SCALE).to(E4M3).float() * LARGEST_SCALE)
    for name in [name for name in saved if re.search(rf"({quantised})\.weight$", name)]:
        saved[name], scales = quantise(saved[name], 1 if ".engram.embed." in name else block, block)
        saved[name.removesuffix("weight") + scale_name] = scales.to(scale_dtype)
    save_file(saved, weights, {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    return checkpoint


def quantise(weight, rows, columns):
    """Each block gets a scale at random among those under which it is exact, so that a misplaced scale shows."""
    scales = LARGEST_SCALE / 2 ** torch.randint(3, (-(-len(weight) // rows), weight.shape[1] // columns))
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight)]
    codes = (weight / spread).to(E4M3)
    assert torch.equal(codes.float() * spread, weight)
    return codes, scales


MLA_WEIGHTS = r"(q_[ab]|kv_b|\.o|gate|up|down)_proj|kv_a_proj_with_mqa|indexer\.(wq_b|wk)"
DEEPSEEK_WEIGHTS = r"attn\.(wq_[ab]|wkv|wo_[ab]|indexer\.wq_b)|shared_experts\.w\d|[eh]_proj|engram\.(embed|wkv)"
PUBLISHED = {
    **{
        name: partial(in_fp8, partial(Checkpoint, name), MLA_WEIGHTS, 128, "weight_scale_inv", torch.float32)
        for name in ("deepseek_v32", "glm_moe_dsa")
    },
    "deepseek_v4": partial(in_fp8, V4InWholeBlocks, DEEPSEEK_WEIGHTS, 128, "scale", E8M0),
    "deepseek_v41": partial(in_fp8, WholeV41, DEEPSEEK_WEIGHTS, 32, "scale", E8M0),
}
