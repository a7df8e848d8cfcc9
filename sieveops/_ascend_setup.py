"""Says what to do when torch_npu or CANN is missing. It is imported first, as torch_npu can break `import torch`."""

from importlib import import_module

SET_UP_CANN = "install the CANN toolkit and ops package that match torch_npu, and source CANN's set_env.sh"

try:
    import_module("torch")
except RuntimeError as error:
    if "torch_npu" in str(error):
        error.add_note(f"torch_npu needs CANN and a CPU build of PyTorch of its own version: {SET_UP_CANN}.")
    raise


def load_torch_npu() -> None:
    """Imports torch_npu, which registers the "npu" device, or raises `ValueError` with the remedy."""
    try:
        import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise ValueError('torch_npu is not installed: run pip install ".[ascend]" in the checkout') from error
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch_npu failed to load ({cause}): {SET_UP_CANN}") from error
