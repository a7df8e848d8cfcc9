"""What the plugin knows of SGLang before it imports any of it."""

from sieveops.integrations._engines import Engine

SGLANG = Engine("SGLang", "SIEVEOPS_SGLANG", ["1.0.1"])
