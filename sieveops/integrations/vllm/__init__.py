"""Serves DeepSeek V3.2, V4 and V4.1, GLM-5 and GLM5Next in vLLM. `SIEVEOPS_VLLM=1` turns it on."""

from functools import cache

from sieveops.integrations.vllm._engine import VLLM

__all__ = ["register"]


def register() -> None:
    """The entry point that vLLM calls in each of its processes. It does nothing unless the switch is on."""
    if VLLM.is_switched_on():
        _install()


@cache
def _install() -> None:
    # vLLM carries on without a plugin whose module fails to load, so whatever can fail is imported here.
    from vllm.version import __version__

    VLLM.check_release(__version__)
    from sieveops.integrations.vllm._patches import install

    install()
