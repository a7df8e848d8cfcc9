"""Times one full-size DeepSeek V3.2 or V4-Flash attention layer in bf16, stock and on sieveops, on a CUDA GPU.

    python examples/transformers_layer_timing.py [--model deepseek_v4] [--contexts 8192 32768]

Each figure is the median wall time of a model with that one layer and no MLP to speak of, and the peak memory that the
call takes beyond the weights and inputs, its cache included. Where a prefill does not fit, it is fed in pieces.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from sieveops.integrations.transformers import enable

PIECE = 2048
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


def make_models(model_type: str) -> dict[str, Any]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=8, **CONFIGS[model_type])
    with torch.device("cuda"):
        stock = transformers.AutoModel.from_config(config).to(torch.bfloat16).eval()
    return {
        "stock": stock,
        "sieveops": enable(copy.deepcopy(stock)),
        "sieveops, fp8": enable(copy.deepcopy(stock), fp8=True),
    }


def feed(model: Any, embeddings: Tensor, piece: int, cache: Any = None) -> Any:
    if cache is None:
        cache = transformers.DynamicCache(config=model.config)
    for part in embeddings.split(piece, 1):
        model(None, None, None, cache, part)  # by position, since the cache argument's name depends on the release
    return cache


def measure(call: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """Milliseconds and GB, after one call to warm up."""
    call()
    seconds, before = [], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e3, (torch.cuda.max_memory_allocated() - before) / 1e9


@torch.no_grad()
def report(name: str, model: Any, context: int, repeats: int) -> None:
    embeddings = torch.randn(1, context, model.config.hidden_size, dtype=torch.bfloat16, device="cuda")
    for piece in (context, PIECE):
        try:
            milliseconds, gigabytes = measure(lambda: feed(model, embeddings, piece), repeats)  # noqa: B023
            break
        except torch.OutOfMemoryError:
            continue
    else:
        print(f"{context:7}  {name:14} out of memory")
        return
    cache = feed(model, embeddings, piece)
    decode, _ = measure(lambda: feed(model, embeddings[:, :1], 1, cache), 9)
    note = "" if piece == context else f"  (out of memory at once, so in pieces of {piece})"
    print(f"{context:7}  {name:14} {milliseconds:10.1f} {gigabytes:8.2f} {decode:10.2f}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=CONFIGS, default="deepseek_v32")
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 32768], metavar="TOKENS")
    parser.add_argument("--repeats", type=int, default=3, help="timed prefills for each figure")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"context  {'':14} prefill ms  peak GB  decode ms")
    models = make_models(args.model)
    for context in args.contexts:
        for name, model in models.items():
            report(name, model, context, args.repeats)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
