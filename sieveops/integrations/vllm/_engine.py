"""What the plugin knows of vLLM before it imports any of it."""

from sieveops.integrations._engines import Engine

VLLM = Engine("vLLM", "SIEVEOPS_VLLM", ["0.36.0"])
# A layer's stores, indexer and attention, as torch.compile sees them. vLLM puts it in the namespace `vllm`.
LAYER_OP = "sieveops_store_and_attend"
