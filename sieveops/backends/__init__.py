"""How ops run. Everything under this package is internal."""

from importlib import import_module

from sieveops.dispatch import Backend, hookimpl


class _Builtin:
    """A plugin whose module is imported when backends are first needed."""

    def __init__(self, module: str) -> None:
        self.__name__ = f"{__name__}.{module}"

    @hookimpl
    def sieveops_backends(self) -> list[Backend]:
        return list(import_module(self.__name__).BACKENDS)


PLUGINS = [_Builtin(module) for module in ("cuda", "triton", "ascend", "vendor", "torch")]
