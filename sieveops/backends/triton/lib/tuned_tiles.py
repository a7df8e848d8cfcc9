"""The tile sizes that `sieveops tune` chose for a card, kept as JSON beside the kernel cache."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import triton

from sieveops._files import write_text
from sieveops._version import __version__
from sieveops.backends.cuda.disk_cache import folder

Tiles = dict[str, dict[str, Any]]  # each kernel's name, and the fields of its tile


def tiles_file(card: str) -> Path:
    return folder() / f"triton-tiles-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


def load_tiles(card: str) -> Tiles:
    """Empty if the card has not been tuned; and, with a warning, if its file cannot be trusted."""
    path = tiles_file(card)
    try:
        return _tiles_in(json.loads(path.read_bytes()), card)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        logging.getLogger("sieveops").warning("ignoring the tile sizes in %s (%s); run `sieveops tune`", path, error)
        return {}


def save_tiles(card: str, tiles: Tiles) -> None:
    write_text(tiles_file(card), json.dumps({**_origin(card), "tiles": tiles, "sha256": _digest(tiles)}, indent=1))


def _tiles_in(saved: Any, card: str) -> Tiles:
    if not isinstance(saved, dict) or saved.get("sha256") != _digest(saved.get("tiles")):
        raise ValueError("the file is damaged")
    for field, ours in _origin(card).items():
        if saved.get(field) != ours:
            raise ValueError(f"they are for {field} {saved.get(field)}, and this is {ours}")
    return dict(saved["tiles"])


def _origin(card: str) -> dict[str, str]:
    return {"card": card, "sieveops": __version__, "triton": triton.__version__}


def _digest(tiles: Any) -> str:
    """A tile that was never checked could fail a call, so an altered file counts as damaged."""
    return hashlib.sha256(json.dumps(tiles, sort_keys=True).encode()).hexdigest()
