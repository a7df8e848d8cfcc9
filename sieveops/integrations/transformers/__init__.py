"""Runs Hugging Face's sparse attention models on sieveops: `enable(model)`."""

try:
    import transformers as _transformers  # noqa: F401
except ImportError as _error:
    raise ImportError(f"{__name__} needs transformers 5.17 or later: {_error}") from _error

from sieveops.integrations.transformers._enable import disable, enable, indexer_loss

__all__ = ["disable", "enable", "indexer_loss"]
