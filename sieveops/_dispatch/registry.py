"""Finds the backends: built-in, registered by hand, or installed under the entry-point group "sieveops"."""

import re
import threading
import warnings
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points

import pluggy

from sieveops._dispatch.interface import Backend

hookimpl = pluggy.HookimplMarker("sieveops")
_hookspec = pluggy.HookspecMarker("sieveops")


class _Hooks:
    @_hookspec
    def sieveops_backends(self) -> Iterable[Backend]:
        """Returns a plugin's backends."""
        raise NotImplementedError


_manager = pluggy.PluginManager("sieveops")
_manager.add_hookspecs(_Hooks)
_lock = threading.RLock()
_found: dict[str, Backend] | None = None
_entry_points_loaded = False

on_change: list[Callable[[], None]] = []


def register_plugin(plugin: object) -> None:
    """Adds a module or object that has a `sieveops_backends` hook, as an entry point would."""
    with _lock:
        _manager.register(plugin)
        _forget()


def unregister_plugin(plugin: object) -> None:
    """Removes a plugin that `register_plugin` added."""
    with _lock:
        _manager.unregister(plugin)
        _forget()


def backends() -> dict[str, Backend]:
    """Every known backend by name, whether or not it can run here."""
    global _found
    with _lock:
        if _found is None:
            _load_entry_points()
            _found = _collect()
        return dict(_found)


def plain_name(text: str) -> str:
    """Case, spaces and `-` for `_` do not matter in a name."""
    return "".join(text.lower().replace("-", "_").split())


def _forget() -> None:
    global _found
    _found = None
    for callback in on_change:
        callback()


def _load_entry_points() -> None:
    global _entry_points_loaded
    if _entry_points_loaded:
        return
    _entry_points_loaded = True
    for entry in entry_points(group="sieveops"):
        try:
            plugin = entry.load()
            if not _manager.is_registered(plugin):
                _manager.register(plugin, entry.name)
        except Exception as error:
            _warn_skipped(entry.name, error)


def _collect() -> dict[str, Backend]:
    found: dict[str, Backend] = {}
    # Hooks are called one by one so that a broken plugin cannot take the others with it.
    for hook in _manager.hook.sieveops_backends.get_hookimpls():
        try:
            offered: Iterable[Backend] = hook.function() or ()  # type: ignore[assignment]
            for backend in offered:
                _check_backend(backend, found)
                found[backend.name] = backend
        except Exception as error:
            _warn_skipped(hook.plugin_name, error)
    return found


def _check_backend(backend: Backend, found: dict[str, Backend]) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"sieveops_backends must return Backend instances, got {backend!r}")
    if not re.fullmatch(r"[\w.-]+", backend.name) or plain_name(backend.name) == "auto":
        raise ValueError(f"a backend's name must be one word other than 'auto', got {backend.name!r}")
    if plain_name(backend.name) in map(plain_name, found):
        raise ValueError(f"the backend name {backend.name!r} is taken")


def _warn_skipped(plugin: str, error: Exception) -> None:
    warnings.warn(f"sieveops skips the broken plugin {plugin!r}: {error!r}", RuntimeWarning, stacklevel=2)
