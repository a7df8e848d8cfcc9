"""Chooses how a cache reaches the vendor's attention op. `explain` and the call both ask here."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch

from sieveops._data.formats import FORMATS
from sieveops.backends.ascend import vendor
from sieveops.backends.ascend.chips import LATENT, LATEST_CANN, PAGE_SIZES, Chip

MAX_COLUMNS = 8192  # of indices in one launch; wider rows are cut, and the parts joined by their statistics
MAX_ROPE_FREE_SLOTS = 1 << 19  # a rope-free cache read in place needs a zero rope for every slot: 64 MiB of it


class Route(Enum):
    PROMISED = "the vendor's paged op, on the caller's indices"
    PAGED = "the vendor's paged op, on compacted slots"
    FLAT = "the vendor's op on the cache as one unpaged request"
    GATHERED = "the vendor's op on gathered rows"


class Keys(NamedTuple):
    """What a route depends on, of one cache and its indices. `columns` is 0 when no indices are given."""

    format: str
    dim: int
    page_size: int
    contiguous: bool
    columns: int
    promised: bool  # plain top-k rows over a block table, with no counts


class Wants(NamedTuple):
    dtype: torch.dtype
    statistics: bool  # the caller asks for them, or a second cache must be joined
    sink: bool


class Installed(NamedTuple):
    obstacle: Callable[[str], str | None]
    takes_sinks: Callable[[], bool]
    cann_release: Callable[[], tuple[int, ...]]


HERE = Installed(vendor.obstacle, vendor.takes_sinks, vendor.cann_release)
USUAL = Installed(lambda name: None, lambda: True, lambda: LATEST_CANN)


def choose(chip: Chip, installed: Installed, keys: Keys, wants: Wants) -> tuple[Route, str]:
    """The route, and for a gather the reason that the cache cannot be read in place."""
    quantized = keys.format in chip.quantized_kv_formats
    if reason := _unreadable(installed, keys, wants.dtype, quantized):
        return Route.GATHERED, reason
    # The paged op gives no statistics, and without them a sink can only be the vendor's own.
    paged = keys.page_size in PAGE_SIZES and not wants.statistics and 0 < keys.columns <= MAX_COLUMNS
    if paged and keys.promised and (not wants.sink or (chip.has_sinks and not quantized and installed.takes_sinks())):
        return Route.PROMISED, ""
    if not chip.masks_padding:
        return Route.GATHERED, (
            f"{chip.name.upper()} lets padding into the softmax, so it reads a cache in place only with "
            "plain_topk=True, a block table, pages of a multiple of 16 up to 1024, and no lse, max or counts"
        )
    if paged and not wants.sink:
        return Route.PAGED, ""
    if quantized:
        return Route.GATHERED, "the quantised op needs pages of a multiple of 16 up to 1024, and gives no lse or sink"
    return Route.FLAT, ""


def _unreadable(installed: Installed, keys: Keys, dtype: torch.dtype, quantized: bool) -> str | None:
    if not keys.contiguous:
        return "the vendor would copy a cache whose planes are not contiguous"
    if quantized:
        if dtype != torch.bfloat16:
            return f"the vendor would read the bf16 rope of {keys.format} as {dtype}"
        return installed.obstacle(vendor.QUANTIZED_ATTENTION)
    values = FORMATS[keys.format].layout(keys.dim).values
    if (values.dtype, values.count) != (dtype, LATENT):
        return f"the vendor cannot read {keys.dim}-wide {keys.format} with a {dtype} query; see preferred_formats"
    return None
