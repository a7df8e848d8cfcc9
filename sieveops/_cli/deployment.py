"""The options that say how a model is served, for the commands that prepare its kernels."""

import argparse
from dataclasses import dataclass

import torch

from sieveops._cli.arguments import add_device, positive
from sieveops._cli.models import add_model, extra_format, find_model, heads_of_a_rank, usual_formats
from sieveops._data.cache import PagedCache
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import probe
from sieveops._models import Model

_TP_SIZES = (1, 2, 4, 8)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Deployment:
    model: Model
    device: torch.device
    head_counts: list[int]  # of one rank, at each tensor-parallel size
    plain_format: str  # the one that holds activations as they are
    latent_format: str
    index_format: str
    page_size: int

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.plain_format]

    def latent_cache(self, num_pages: int) -> PagedCache:
        return self._zeros(self.latent_format, self.model.dim, num_pages)

    def extra_cache(self, num_pages: int) -> PagedCache:
        return self._zeros(extra_format(self.latent_format), self.model.dim, num_pages)

    def index_cache(self, num_pages: int) -> PagedCache:
        return self._zeros(self.index_format, self.model.index_dim, num_pages)

    def _zeros(self, format: str, dim: int, num_pages: int) -> PagedCache:
        return PagedCache.zeros(format, num_pages, self.page_size, dim=FORMATS[format].dim_for(dim), device=self.device)


def add_deployment(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("--tp", type=positive, nargs="+", metavar="N", help="tensor-parallel sizes; default: 1 2 4 8")
    add("--format", choices=FORMATS, metavar="F", help="of the latent cache; default: the model's on this chip")
    add("--index-format", choices=FORMATS, metavar="F", help="default: the chip's preferred one")
    add("--page-size", type=positive, default=64, metavar="P", help="default: %(default)s")
    add("--dtype", choices=_DTYPES, default="bf16", help="of the activations; default: %(default)s")
    add_device(parser)


def find_deployment(args: argparse.Namespace, device: torch.device) -> Deployment:
    model = find_model(args.model)
    sizes = args.tp or [size for size in _TP_SIZES if model.heads % size == 0]
    heads = [heads_of_a_rank(model, args.model, size) for size in sizes]
    latent, index = (args.dtype if each == "bf16" else each for each in usual_formats(model, probe(device)))
    return Deployment(
        model, device, heads, args.dtype, args.format or latent, args.index_format or index, args.page_size
    )
