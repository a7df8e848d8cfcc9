"""Serves DeepSeek V3.2 and GLM-5 in SGLang. `SIEVEOPS_SGLANG=1` turns it on."""

from functools import cache

from sieveops.integrations._engines import NotServedError
from sieveops.integrations.sglang._engine import SGLANG

__all__ = ["register"]


def register() -> None:
    """The entry point that SGLang calls in each of its processes. It does nothing unless the switch is on."""
    try:
        if SGLANG.is_switched_on():
            _install()
    except Exception as error:
        # SGLang logs a plugin's `Exception` and serves without the plugin, but lets `SystemExit` through.
        message = str(error) if isinstance(error, NotServedError) else f"sieveops cannot start in SGLang: {error!r}"
        raise SystemExit(message) from error


@cache
def _install() -> None:
    from sglang.version import __version__

    SGLANG.check_release(__version__)
    from sieveops.integrations.sglang._hooks import install

    install()
