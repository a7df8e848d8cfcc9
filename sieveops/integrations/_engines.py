"""What the serving engines' plugins share: the switch, the checks at start-up, patching and the log line."""

import hashlib
import inspect
import os
import pkgutil
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sieveops._version import __version__


class NotServedError(RuntimeError):
    """The engine was set up in a way that its plugin cannot serve correctly."""


@dataclass(frozen=True)
class Patch:
    """Something in an engine that is replaced without a hook, or only relied on.

    `target` is `module:name` or `module:Class.name`, and `digest` is `digest_of(target)` in the tested release.
    `replace` maps the engine's object to the one that takes its place. Without it the target is only checked.
    """

    target: str
    digest: str
    replace: Callable[[Any], Any] | None = None


def digest_of(target: str) -> str:
    """A hash of the source of the function or class that `target` names now, which another plugin may have replaced."""
    found = pkgutil.resolve_name(target)
    # A property and a Triton kernel each hold their function.
    found = getattr(found, "fget", None) or getattr(found, "fn", found)
    return hashlib.sha256(textwrap.dedent(inspect.getsource(found)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Engine:
    name: str
    switch: str
    tested_releases: Collection[str]

    def is_switched_on(self) -> bool:
        value = os.environ.get(self.switch, "").strip().lower()
        if value not in ("", "0", "false", "off", "no", "1", "true", "on", "yes"):
            raise ValueError(f"{self.switch} must be 1 or 0, got {os.environ[self.switch]!r}")
        return value in ("1", "true", "on", "yes")

    def refusal(self, what: str) -> NotServedError:
        return NotServedError(f"sieveops does not serve {what}. Unset {self.switch} to run {self.name} without it.")

    def check_release(self, version: str) -> None:
        """A local part, as in 1.2.0+cu129, names a build of the same release."""
        if version.partition("+")[0] not in self.tested_releases:
            raise self.refusal(f"{self.name} {version}: it is tested with {', '.join(self.tested_releases)}")

    def apply(self, patches: Sequence[Patch]) -> None:
        """Applies all of the patches, or none if any target has changed. Call it once in a process."""
        if changed := [patch.target for patch in patches if not _is_unchanged(patch)]:
            raise self.refusal(f"this {self.name}, which differs from the tested release in {', '.join(changed)}")
        for patch in patches:
            if patch.replace is not None:
                module, _, path = patch.target.partition(":")
                holder, _, name = path.rpartition(".")
                owner = pkgutil.resolve_name(f"{module}:{holder}")
                setattr(owner, name, patch.replace(getattr(owner, name)))

    def start_up_line(self, backend_of: Iterable[tuple[str, str | None]] | Mapping[str, str | None]) -> str:
        """Names the backends, from pairs of an op and what `explain` chose for one of its calls."""
        ops_on: dict[str, dict[str, None]] = {}
        for op, backend in backend_of.items() if isinstance(backend_of, Mapping) else backend_of:
            ops_on.setdefault(str(backend), {})[op] = None
        served = "; ".join(f"{', '.join(ops)} on {backend}" for backend, ops in ops_on.items())
        return f"sieveops {__version__} serves {self.name}: {served}"


def _is_unchanged(patch: Patch) -> bool:
    try:
        return digest_of(patch.target) == patch.digest
    except (AttributeError, ModuleNotFoundError, TypeError, OSError) as error:
        # A library that the engine needs and lacks is no change to the engine.
        if isinstance(error, ModuleNotFoundError) and not patch.target.startswith(error.name or ""):
            raise
        return False
