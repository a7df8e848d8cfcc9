"""Shows which backend runs an op on a chip."""

import argparse
import json
from dataclasses import replace
from typing import Any

from sieveops._cli.arguments import find_device, positive
from sieveops._cli.models import add_model, extra_format, find_model, heads_of_a_rank, usual_formats
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import KNOWN_HARDWARE, Hardware, probe
from sieveops._models import Model
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_on, explain_sample
from sieveops._ops.sample import Sample, Shape, floats, ints


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", choices=OPS, metavar="OP", help=f"one of {', '.join(OPS)}")
    add(
        "--hardware",
        choices=KNOWN_HARDWARE,
        type=str.lower,
        help="a chip with its usual toolchain and no vendor library; default: this machine",
    )
    add_model(parser, required=False)
    add("--tp", type=positive, metavar="N", help="the tensor-parallel size, which divides the model's attention heads")
    add("--format", choices=FORMATS, metavar="F", help="the cache's format; default: the chip's preferred one")
    add("--heads", type=positive, metavar="H", help="default: 128, or 64 for the indexer")
    add("--dim", type=positive, metavar="D", help="default: the format's; else 576, or 128 for the indexer")
    add("--page-size", type=positive, default=Shape.page_size, metavar="P", help="default: %(default)s")
    add("--k", type=positive, help=f"default: {Shape.k}")
    add("--rows", type=positive, default=Shape.rows, metavar="T", help="one a request; default: %(default)s")
    add("--backend", metavar="B", help="an override, as for backend=")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    hardware = KNOWN_HARDWARE[args.hardware] if args.hardware else probe(find_device(None))
    if args.model is not None:
        arguments = _call_of(find_model(args.model), args, hardware) | {"backend": args.backend}
        explanation = explain_on(hardware, OPS[args.op].function, (), arguments)
    elif args.tp:
        raise ValueError("--tp needs --model: without one, give --heads")
    else:
        shape = Shape(args.format, args.heads, args.dim, args.page_size, args.k or Shape.k, args.rows)
        explanation = explain_sample(args.op, hardware, shape, args.backend)
    print(json.dumps(explanation.to_json(), indent=2) if args.json else explanation)
    return 0


def _call_of(model: Model, args: argparse.Namespace, hardware: Hardware) -> dict[str, Any]:
    """The op's sample call as the model makes it. A flag overrides the model's own value."""
    op, attends = OPS[args.op], args.op == "sparse_attention"
    heads = heads_of_a_rank(model, args.model, args.tp or 1)
    format, index_format = usual_formats(model, hardware)
    dim, k = model.dim, args.k or (model.attended if attends else model.k)
    if op.serves_indexer or (args.format and FORMATS[args.format].role == "index" and not attends):
        format, heads, dim = index_format, model.index_heads, model.index_dim
    shape = Shape(args.format or format, args.heads or heads, args.dim or dim, args.page_size, k, args.rows)
    sample = Sample(shape, hardware.name, op.serves_indexer)
    call = op.sample(sample)
    if args.op in ("topk", "indexer_topk"):
        call |= {"keep_first": model.keep_first, "keep_last": model.keep_last}
    if args.op == "indexer_topk" and model.top_blocks:
        call["within"] = ints(sample.rows, model.top_blocks)
    if attends:
        rope = model.dim - model.value_dim
        has_wider_latent = rope and sample.dim > model.dim  # in a model with no rope apart, the excess stands for one
        call["value_dim"] = sample.dim - rope if has_wider_latent else min(model.value_dim, sample.dim)
        if model.sink:
            call["sink"] = floats(sample.heads)
        if model.window:
            pooled = Sample(replace(shape, format=extra_format(sample.cache.format)), hardware.name, False)
            call |= {"extra_cache": pooled.cache, "extra_indices": call["indices"], "extra_batch": call["batch"]}
            call["indices"] = ints(sample.rows, model.window)
    return call
