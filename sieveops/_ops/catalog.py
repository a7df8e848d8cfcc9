"""Every op, by name. Importing an op's module declares it, and registers it with `torch.library`."""

import pkgutil
from importlib import import_module
from typing import Any

from sieveops import _ops
from sieveops._ops.op import DECLARED, Op

for _module in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}."):
    if _module.name != __name__:
        import_module(_module.name)

OPS: dict[str, Op[Any]] = dict(sorted(DECLARED.items()))
