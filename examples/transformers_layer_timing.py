"""Times one full-size DeepSeek V3.2 or V4-Flash attention layer in bf16, stock and on sieveops, on a CUDA GPU.

    python examples/transformers_layer_timing.py [--model deepseek_v4] [--contexts 8192 32768] [--train]

Each figure is the median wall time of a model with that one layer and no MLP to speak of, and the peak memory that the
call takes beyond the weights and inputs, its cache included. Where a prefill does not fit, it is fed in pieces.
`--train` times a forward and a backward pass instead, and the memory then includes the weights' gradients.
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from sieveops.integrations.transformers import enable, indexer_loss

PIECE = 2048
WITH_LOSS = "+ indexer loss"
# Sizes at which a CPU can try this script.
SMALL = {"hidden_size": 64, "num_attention_heads": 8, "q_lora_rank": 32, "index_n_heads": 4, "index_topk": 16}
SMALL_BY_MODEL = {"deepseek_v32": {"num_key_value_heads": 8}, "deepseek_v4": {"o_lora_rank": 8, "sliding_window": 8}}
# V4's layer is one with an indexer.
CONFIGS = {
    "deepseek_v32": {"intermediate_size": 8},
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention"],
        "moe_intermediate_size": 8,
        "mlp_layer_types": ["moe"],
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
    },
}


def make_models(model_type: str, is_small: bool, is_trained: bool, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    sizes = CONFIGS[model_type] | (SMALL | SMALL_BY_MODEL[model_type] if is_small else {})
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=8, **sizes)
    with torch.device(device):
        stock = transformers.AutoModel.from_config(config).to(torch.bfloat16).train(is_trained)
    models = {"stock": stock, "sieveops": enable(copy.deepcopy(stock))}
    if is_trained:
        return models | {WITH_LOSS: enable(copy.deepcopy(stock), indexer_loss=1.0)}
    return models | {"sieveops, fp8": enable(copy.deepcopy(stock), fp8=True)}


def feed(model: Any, embeddings: Tensor, piece: int, cache: Any = None) -> Any:
    if cache is None:
        cache = transformers.DynamicCache(config=model.config)
    for part in embeddings.split(piece, 1):
        model(None, None, None, cache, part)  # by position, since the cache argument's name depends on the release
    return cache


def measure(call: Callable[[], Any], repeats: int, device: torch.device) -> tuple[float, float]:
    """Milliseconds and GB, after one call to warm up. A CPU's memory is not measured."""
    call()
    seconds, is_gpu, synchronize = [], device.type == "cuda", torch.get_device_module(device).synchronize
    if is_gpu:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e3, (torch.cuda.max_memory_allocated() - before) / 1e9 if is_gpu else math.nan


@torch.no_grad()
def serving(model: Any, embeddings: Tensor, repeats: int) -> str:
    for piece in (embeddings.shape[1], PIECE):
        try:
            milliseconds, gigabytes = measure(partial(feed, model, embeddings, piece), repeats, model.device)
            break
        except torch.OutOfMemoryError:
            continue
    else:
        return "out of memory"
    cache = feed(model, embeddings, piece)
    decode, _ = measure(lambda: feed(model, embeddings[:, :1], 1, cache), 9, model.device)
    note = "" if piece == embeddings.shape[1] else f"  (out of memory at once, so in pieces of {piece})"
    return f"{milliseconds:10.1f} {gigabytes:8.2f} {decode:10.2f}{note}"


def training(model: Any, embeddings: Tensor, repeats: int, has_indexer_loss: bool) -> str:
    def step() -> None:
        hidden = model(inputs_embeds=embeddings.detach().requires_grad_(), use_cache=False).last_hidden_state
        loss = (hidden * embeddings).mean()
        (loss + indexer_loss(model) if has_indexer_loss else loss).backward()
        model.zero_grad()

    try:
        return "{:10.1f} {:8.2f}".format(*measure(step, repeats, model.device))
    except torch.OutOfMemoryError:
        model.zero_grad()
        return "out of memory"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", choices=CONFIGS, default="deepseek_v32")
    add("--contexts", type=int, nargs="+", metavar="TOKENS", help="default: 8192 32768, and 4096 too with --train")
    add("--repeats", type=int, default=3, help="timed calls for each figure")
    add("--train", action="store_true", help="time a forward and a backward pass")
    add("--small", action="store_true", help="a tiny layer and context, which a CPU can run")
    args = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.small:
        parser.error("needs a CUDA GPU, or --small")
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"context  {'':14} {'   step ms  peak GB' if args.train else 'prefill ms  peak GB  decode ms'}")
    models = make_models(args.model, args.small, args.train, device)
    for context in args.contexts or ([32] if args.small else [4096] * args.train + [8192, 32768]):
        for name, model in models.items():
            embeddings = torch.randn(1, context, model.config.hidden_size, dtype=torch.bfloat16, device=device)
            if args.train:
                figures = training(model, embeddings, args.repeats, name == WITH_LOSS)
            else:
                figures = serving(model, embeddings, args.repeats)
            print(f"{context:7}  {name:14} {figures}", flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
