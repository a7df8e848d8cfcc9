"""Pins who serves what on every chip, so that widening one backend cannot reorder another chip's choice unnoticed.

After a deliberate change, `make pins` runs this file, which rewrites pins.txt and the tables in docs/support.md.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import sieveops as so
from sieveops._cli import main
from sieveops._cli.support_table import support_table
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._dispatch.selection import resolve
from sieveops._models import MODELS
from sieveops._ops.catalog import OPS
from sieveops._ops.explain import explain_sample
from sieveops._ops.sample import Shape

PINS = Path(__file__).with_name("pins.txt")
DOC = Path(__file__).parents[2] / "docs/support.md"
GPUS = [chip for chip, hardware in KNOWN_HARDWARE.items() if hardware.device_type == "cuda"]
PHASES = {"decode": ("few", 1), "batch": ("some", 1), "verify": ("some", 4), "prefill": ("many", 0)}
INDEX_OPS = ("indexer_logits", "indexer_topk")
# The features that change more of a call than its list of them, or that its sample has already.
VARIED_APART = ("lengths", "out_dtype", "value_dim", "extra_cache")


def switches():
    return [name for name in os.environ if name.startswith("SIEVEOPS_") or name == "TRITON_INTERPRET"]


def sample(op, chip, **shape):
    return explain_sample(op, KNOWN_HARDWARE[chip], Shape(**shape)).combination


def ranking(combination):
    """Every backend that serves the call, best first, after the choice if that is made of parts."""
    explanation = resolve(combination, "auto", OPS[combination.op].parts)
    names = [each.name for each in explanation.candidates if each.supported]
    return " > ".join(dict.fromkeys([explanation.backend or "none", *names]))


def holds(format, dim):
    return FORMATS[format].holds(dim)


def ops_in_pinned_order():
    """A new op goes last, so that the file's history shows only real changes."""
    return list(dict.fromkeys([*re.findall(r"^(\w+):", PINS.read_text(), re.MULTILINE), *OPS]))


def model_calls(chip, op, format):
    """Each model's calls by (model, phase, ranks), wherever the format can hold its rows."""
    for name, model in MODELS.items():
        is_index = op in INDEX_OPS or (op != "sparse_attention" and FORMATS[format].role == "index")
        dim = model.index_dim if is_index else model.dim
        for ranks in (1, 2, 4, 8) if op == "sparse_attention" else (1,):
            if holds(format, dim):
                heads, k = (model.index_heads, model.k) if is_index else (model.heads // ranks, model.attended)
                call = sample(op, chip, format=format, dim=dim, heads=heads, k=k)
                if model.window and op == "sparse_attention":
                    features = frozenset({"sink", "extra_cache"})
                    call = call._replace(k=model.window, extra_cache=call.cache, features=features)
                for phase, (rows, each) in PHASES.items():
                    yield (
                        (name, phase, f"tp{ranks}"),
                        call._replace(rows=rows, rows_per_request=each if call.causal else 0),
                    )


def variations(chip, op):
    """The usual call, and each with one thing changed."""
    usual = sample(op, chip)
    yield "usual", usual
    yield "many_rows", usual._replace(rows="many", rows_per_request=0)
    for feature in dict(OPS[op].record.features):
        if feature not in VARIED_APART:
            yield feature, usual._replace(features=usual.features | {feature})
    for heads in (1, 12, 32, 96, 256) if usual.heads else ():
        yield f"heads={heads}", usual._replace(heads=heads)
    for k in (1, 133, 512, 2051, 20000) if usual.k else ():
        yield f"k={k}", usual._replace(k=k)
    if usual.dtype not in (None, torch.int32) and op != "merge_topk":
        for dtype in (torch.bfloat16, torch.float16, torch.float32, *((E4M3, torch.int8) if op in INDEX_OPS else ())):
            out_dtype = dtype if op in ("sparse_attention", "merge_partials") else usual.out_dtype
            yield str(dtype).removeprefix("torch."), usual._replace(dtype=dtype, out_dtype=out_dtype)
    if op == "indexer_logits":
        yield "16_bit_out", usual._replace(out_dtype=torch.bfloat16, features=frozenset({"out_dtype"}))
    if op == "sparse_attention":
        yield "value_dim=256", usual._replace(value_dim=256, features=frozenset({"value_dim"}))
        yield "plain_topk", usual._replace(plain_topk=True)
        yield "slots", usual._replace(cache=usual.cache._replace(addressing="slots"), causal=False, rows_per_request=0)
    if usual.cache:
        changes = [("page_size", size) for size in (1, 7, 16, 128)]
        changes += [("alignment", 2), ("packing", "pages"), ("packing", "strided")]
        changes += [("addressing", "packed")] if usual.cache.addressing == "paged" else []
        for field, value in changes:
            yield f"{field}={value}", usual._replace(cache=usual.cache._replace(**{field: value}))


def grouped(calls):
    groups = defaultdict(list)
    for key, call in calls:
        groups[ranking(call)].append(key)
    return groups


def briefly(keys, everything):
    """Names a set of (model, phase, ranks) by the axes on which it is limited, split up until that says it all."""
    axes = [list(dict.fromkeys(axis)) for axis in zip(*keys, strict=True)]
    if keys != [key for key in everything if all(part in axis for part, axis in zip(key, axes, strict=True))]:
        split = next(index for index, axis in enumerate(axes) if len(axis) > 1)
        return "; ".join(briefly([key for key in keys if key[split] == part], everything) for part in axes[split])
    wholes = zip(*everything, strict=True)
    limits = [",".join(axis) for axis, whole in zip(axes, wholes, strict=True) if set(axis) != set(whole)]
    return " ".join(limits) or "every model"


def pins_of(chip):
    lines = [f"[{chip}]"]
    for op in ops_in_pinned_order():
        groups = grouped(variations(chip, op))
        (usual, _), *others = groups.items()
        lines += [f"{op}: {usual}", *(f"    with {' '.join(keys)}: {order}" for order, keys in others)]
        formats = defaultdict(list)
        for format in FORMATS if op in ("store", "gather", "sparse_attention", *INDEX_OPS) else ():
            calls = dict(model_calls(chip, op, format))
            for order, keys in grouped(calls.items()).items():
                formats[briefly(keys, list(calls)), order].append(format)
        lines += [f"    in {' '.join(names)}, for {who}: {order}" for (who, order), names in formats.items()]
    return "\n".join(lines) + "\n"


def format_table(op, dim):
    chips = [chip for chip in KNOWN_HARDWARE if chip != "cpu"]
    formats = [format for format in FORMATS if holds(format, dim) or (dim == 576 and holds(format, 512))]
    columns = defaultdict(list)
    for chip in chips:
        columns[tuple(explain_sample(op, KNOWN_HARDWARE[chip], Shape(each)).backend for each in formats)].append(chip)
    return [
        ["format", *map(", ".join, columns.values())],
        *zip((f"`{each}`" for each in formats), *columns, strict=True),
    ]


def markdown(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + "\n"


def updated_doc():
    tables = iter([support_table(), format_table("sparse_attention", 576), format_table("indexer_logits", 128)])
    return re.sub(r"(?<=<!-- make pins -->\n)(\|.*\n)*", lambda _: markdown(next(tables)), DOC.read_text())


@pytest.fixture(autouse=True)
def no_switches():
    with pytest.MonkeyPatch.context() as patch:
        for name in switches():
            patch.delenv(name)
        so.reload_env()
        yield
    so.reload_env()


@pytest.mark.parametrize("chip", KNOWN_HARDWARE)
def test_selection_is_as_pinned(chip):
    pinned = {section.split("\n")[0]: section.strip() for section in PINS.read_text().split("\n\n")}
    assert pins_of(chip).strip() == pinned[f"[{chip}]"], "if this change is meant, run `make pins`"


def test_the_docs_carry_the_current_tables():
    assert DOC.read_text() == updated_doc(), "run `make pins`"


@pytest.mark.parametrize("chip", KNOWN_HARDWARE)
def test_the_portable_backends_decline_nothing(chip):
    required = {"torch", "triton"} if chip in GPUS else {"torch"}
    for op in OPS:
        for name, call in variations(chip, op):
            assert required <= set(ranking(call).split(" > ")), (op, name)


@pytest.mark.parametrize("chip", GPUS)
@pytest.mark.parametrize("format", ["fp8_ds_mla_nope", "fp8_ds_mla", "fp8_ds_v4", "bf16"])
def test_every_gpu_has_a_kernel_for_a_512_wide_row(chip, format):
    for op in ("store", "sparse_attention"):
        assert explain_sample(op, KNOWN_HARDWARE[chip], Shape(format, heads=64, dim=512)).backend not in (None, "torch")


def test_info_prints_the_support_table(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    printed = [re.split(r"  +", line.strip()) for line in capsys.readouterr().out.splitlines()]
    assert all(row in printed for row in support_table())


if __name__ == "__main__":
    for name in switches():
        del os.environ[name]
    header = "# Written by `make pins`: the backends that serve each call, best first.\n"
    PINS.write_text("\n".join([header, *map(pins_of, KNOWN_HARDWARE)]))
    DOC.write_text(updated_doc())
