"""`--model`: the shapes of a model, from its published name, its folder or its `config.json`."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import Hardware
from sieveops._models import PUBLISHED, Model
from sieveops._preferred import preferred_on

_MLA_FORMATS = {(512, 64): "fp8_ds_mla", (512, 0): "fp8_ds_mla_nope"}
_INDEX_PAIRS = {"deepseek_v32": "halves", "axk2": "halves", "deepseek_v4": "last", "hy_v4": "last"}
_V4_FORMATS = {(448, 64): "fp8_ds_v4"}


def add_model(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    help = "a published name such as zai-org/GLM-5.1, a model folder or a config.json"
    parser.add_argument("--model", required=required, metavar="MODEL", help=help)


def find_model(text: str) -> Model:
    """A config says more than a name, so a file or a folder that holds one comes first."""
    path = os.path.expanduser(text)
    config = os.path.join(path, "config.json") if os.path.isdir(path) else path
    if os.path.exists(config) or text.endswith(".json"):
        return _from_config(_Fields.read(Path(config)))
    # What stands around a name is its publisher, quantisation or date, as in nvidia/GLM-5.1-NVFP4.
    words = re.sub(r"[_ ]", "-", Path(text).name.lower())
    names = [name for name in PUBLISHED if re.search(rf"(^|-){re.escape(name)}(\.0)?(-|$)", words)]
    if not names:
        raise ValueError(
            f"--model must be a config.json, a folder that holds one, or one of {', '.join(sorted(PUBLISHED))}; "
            f"got {text!r}"
        )
    return PUBLISHED[max(names, key=len)]


def heads_of_a_rank(model: Model, name: str, ranks: int) -> int:
    if model.heads % ranks:
        raise ValueError(f"--tp must divide {name}'s {model.heads} heads, got {ranks}")
    return model.heads // ranks


def usual_formats(model: Model, hardware: Hardware) -> tuple[str, str]:
    """The formats of the model's latent and index caches on a chip."""
    preferred = preferred_on(hardware.name)
    prefers = hardware.device_type == "npu" and not model.window and FORMATS[preferred.kv].holds(model.dim)
    index = preferred.index if FORMATS[preferred.index].holds(model.index_dim) else "bf16"
    return preferred.kv if prefers else model.kv_format, index


def extra_format(window_format: str) -> str:
    """The format of the compressed rows that go with a window."""
    return "fp4_ds_v41" if window_format == "fp8_ds_v41" else window_format


class _Fields:
    """A config's fields, with those of its language model and indexer where it nests them."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self._path = path
        for nested in ("text_config", "dsa_config"):
            if isinstance(fields.get(nested), dict):
                fields = fields | fields[nested]
        self._fields = {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def read(cls, path: Path) -> "_Fields":
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path} as a model's config: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(fields).__name__}")
        return cls(path, fields)

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name, default)

    def count(self, name: str, *, least: int = 1, default: int | None = None) -> int:
        value = self.get(name, default)
        if value is None:
            raise ValueError(f"{self._path} has no {name}, so it is no model with an indexer and one shared KV head")
        if type(value) is not int or not least <= value < 2**31:
            raise ValueError(f"{name} in {self._path} must be a whole number from {least} up, got {value!r}")
        return value


def _from_config(fields: _Fields) -> Model:
    picked, rope = fields.count("index_topk"), fields.count("qk_rope_head_dim", least=0)
    shared: dict[str, Any] = {
        "heads": fields.count("num_attention_heads"),
        "rope_dim": rope,
        "index_heads": fields.count("index_num_heads" if "index_num_heads" in fields else "index_n_heads"),
        "index_dim": fields.count("index_head_dim"),
        "keep_first": fields.count("index_init_tokens", least=0, default=0),
        "keep_last": fields.count("index_local_tokens", least=0, default=0),
        "top_blocks": fields.count("candidate_topk_blocks", least=0, default=0),
    }
    model_type = str(fields.get("model_type"))
    shared["index_pairs"] = next((each for name, each in _INDEX_PAIRS.items() if model_type.startswith(name)), "first")
    if model_type.startswith("deepseek_v4"):
        latent = fields.count("head_dim", least=rope + 1) - rope
        return Model(
            latent_dim=latent,
            k=picked,
            attended=picked,
            kv_format=_V4_FORMATS.get((latent, rope), "bf16"),
            window=fields.count("sliding_window"),
            sink=True,
            pool_size=2 if model_type.startswith("deepseek_v41") else 4,
            **shared,
        )
    latent, pool_size = fields.count("kv_lora_rank"), fields.count("index_kpool", default=1)
    tail = pool_size - 1 if fields.get("index_kpool_always_select_tail", True) else 0
    return Model(
        latent_dim=latent,
        k=fields.count("index_topk", least=pool_size) // pool_size,
        attended=picked + tail,
        kv_format=_MLA_FORMATS.get((latent, rope), "bf16"),
        sink=model_type.startswith("hy_v4"),
        pool_size=pool_size,
        **shared,
    )
