"""The benchmark's rows."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from sieveops.bench.case import AUTO, Case
from sieveops.bench.sweep import sweep

# SGLang's top-k is at its worst at 32,768, the last length at which it uses no cluster.
HEADLINE_CONTEXT = 40 << 10
TRAIN_FORWARD = "train-forward-h64"
SWEEP = "sweep"  # whose rows follow a seed, so that it is not among the suites that are published
_PATTERNS = ("clustered", "sorted", "reversed", "tied")
_UNUSUAL: dict[str, dict[str, Any]] = {
    "deterministic": {"deterministic": True},
    "contended": {"picks": "contended"},
    "half_empty": {"picks": "half_empty"},
}
_BATCHES, _FEWER_BATCHES = (1, 8, 32, 128), (1, 32, 128)


def _grid(base: Case, **axes: Sequence[Any]) -> list[Case]:
    """One case for each combination."""
    return [replace(base, **dict(zip(axes, point, strict=True))) for point in product(*axes.values())]


def _decode() -> list[Case]:
    step, attention = Case("step", heads=16), Case("attention", heads=16)
    return [
        *_grid(step, context=(HEADLINE_CONTEXT, Case.context), heads=(128, 16), batch=_BATCHES),
        Case("step", 64, context=4096, heads=128),
        *_grid(replace(step, batch=32), rows_each=(3, 4)),
        replace(step, batch=32, context=128 << 10, ragged=True),
        *_grid(Case("logits"), batch=_FEWER_BATCHES),
        *_grid(Case("logits"), rows_each=(3, 4), batch=(32, 128)),
        *_grid(Case("topk"), context=(Case.context, HEADLINE_CONTEXT, 128 << 10), batch=_FEWER_BATCHES),
        *_grid(attention, batch=_BATCHES),
        *_grid(attention, heads=(64, 128), batch=_FEWER_BATCHES),
        *_grid(replace(attention, format="bf16"), batch=_FEWER_BATCHES),
        *_grid(Case("attention", heads=64, format="fp8_ds_v4", k=512), batch=_FEWER_BATCHES),
        Case("layer", 32, heads=128),
        Case("host", heads=128),
        Case("selection", heads=128),
    ]


def _prefill() -> list[Case]:
    contexts, attention = (32 << 10, 128 << 10), Case("attention", rows_each=4096)
    return [
        *_grid(Case("logits", rows_each=4096), index_heads=(64, 32), packed=(True, False)),
        *_grid(Case("topk", rows_each=4096), context=contexts),
        *_grid(Case("indexer_topk", rows_each=4096), index_heads=(64, 32), context=contexts),
        *_grid(replace(attention, format="bf16"), picks=("independent", "shared"), heads=(8, 16, 64, 128)),
        *_grid(attention, picks=("independent", "shared"), heads=(16, 128)),
        Case("layer", rows_each=4096, heads=128),
    ]


def _cliff(name: str, case: Case, best: str, **changes: Any) -> Case:
    """Work as engines send it. `changes` bring it into our best form, which `best` names."""
    return replace(case, label=f"serving-{name}", baseline=replace(case, label=best, **changes))


def _serving() -> list[Case]:
    prompts = Case("attention", 32, 128, context=128, heads=16, picks="leading")
    dense = Case("attention", 128, context=1024, heads=16, format="bf16", picks="all", longest=64 << 10)
    wide = Case("indexer_topk", context=8192, table_length=1 << 20)
    skewed = Case("indexer_topk", 256, context=4096, longest=160 << 10, backend="triton")
    quantize, eager = Case("quantize_query", 2048, context=64, backend="triton"), Case("host", heads=128)
    ue8m0 = Case("indexer_topk", 32, index_format="fp8_index_ue8m0")
    return [
        _cliff("short-prompts", prompts, "with counts", picks="counted"),
        _cliff("dense-skewed", dense, "in two calls", apart=True),
        _cliff("pages-of-1", Case("logits", 32, page_size=1), "on pages of 64", page_size=64),
        _cliff("ue8m0", ue8m0, "on fp8_index", index_format="fp8_index"),
        _cliff("wide-table-prefill", replace(wide, rows_each=8192), "with max_length", table_length=0),
        _cliff("wide-table-verify", replace(wide, batch=128, rows_each=4), "with max_length", table_length=0),
        _cliff("eager-int64", replace(eager, int64_lengths=True), "with int32", int64_lengths=False),
        _cliff("triton-skewed", skewed, "in two calls", apart=True),
        _cliff("triton-quantize_query", quantize, "as selected", backend=AUTO),
        _cliff("triton-eager", replace(eager, backend="triton"), "as selected", backend=AUTO),
    ]


def _v41() -> list[Case]:
    """What DeepSeek V4.1's own formats and candidate blocks save."""
    indexer = Case("indexer_topk", 32, context=256 << 10, index_heads=32, k=512, label="without blocks")
    step = replace(indexer, op="step", context=128 << 10, heads=8)
    on_fp8 = replace(step, format="fp8_ds_v4", window_format="fp8_ds_v4", label="on V4's formats")
    on_fp4 = replace(step, format="fp4_ds_v41", window_format="fp8_ds_v41", index_format="fp4_index")
    return [
        replace(on_fp4, label="v41-step", baseline=on_fp8),
        replace(indexer, within=2048, label="v41-within", baseline=indexer),
    ]


def _other_widths() -> list[Case]:
    """No peer takes A.X K2's keys, or those of dots3-note's sliding windows."""
    plain = Case("attention", format="bf16", picks="shared", label="fallback")
    models = {
        "axk2": replace(plain, heads=32, dim=160, value_dim=128),
        "dots3-window": replace(plain, heads=64, dim=1088, value_dim=1024, context=512, picks="all"),
    }
    return [
        replace(
            case, label=f"{name}-{'t' if case.is_prefill else 'b'}{case.rows}", baseline=replace(case, backend="triton")
        )
        for name, model in models.items()
        for case in (*_grid(model, batch=_FEWER_BATCHES), replace(model, batch=8, rows_each=512))
    ]


def _between() -> list[Case]:
    """Shapes off the decode table's grid, and scores that defeat a guessed threshold."""
    batches, contexts = (3, 20, 48, 96, 200), (5000, 50_000, 200_000)
    step = Case("step", heads=16)
    return [
        *_grid(step, heads=(16, 128), batch=batches),
        *_grid(step, context=contexts, batch=(3, 48)),
        *_grid(replace(step, batch=20), heads=(8, 12, 32)),
        *_grid(step, scores=_PATTERNS, batch=(1, 32)),
        *_grid(Case("logits"), batch=batches),
        *_grid(Case("logits", 20), context=contexts),
        *_grid(Case("topk"), batch=batches),
        *_grid(Case("topk"), context=contexts, batch=(3, 48)),
        *_grid(Case("topk"), scores=_PATTERNS, batch=_FEWER_BATCHES),
        *_grid(Case("attention"), heads=(16, 128), batch=batches),
        *_grid(Case("attention"), heads=(8, 12, 32), batch=(3, 48)),
        *_grid(Case("indexer_topk", rows_each=4096), scores=_PATTERNS),
    ]


def _scaling() -> list[Case]:
    """Time over the limit is constant when time follows the row-key pairs. The peers would hold up to 32 GiB."""
    base = Case("indexer_topk", rows_each=8192, has_peer=False)
    return _grid(base, context=(100 << 10, 256 << 10, 512 << 10, 1024 << 10))


def _triton() -> list[Case]:
    """What chips without our CUDA kernels run, at the batches that serving uses."""
    batches = (32, 128)
    cases = [
        *_grid(Case("step"), heads=(128, 16), batch=batches),
        *_grid(Case("logits"), rows_each=(1, 4), batch=batches),
        *_grid(Case("topk"), context=(Case.context, 128 << 10), batch=batches),
        *_grid(Case("attention"), heads=(16, 128), batch=batches),
    ]
    return [replace(case, backend="triton") for case in cases]


def _train() -> list[Case]:
    """The rows of a long sequence's last chunk. Unusual forms of the backward are timed against the usual one."""
    backward = Case("backward", rows_each=4096, heads=64, format="bf16", has_peer=False)
    usual, indexer = replace(backward, label="train-backward-h64"), replace(backward, heads=0)
    scores = replace(indexer, op="scores_backward", label="train-indexer_scores_backward")
    return [
        replace(backward, op="attention", label=TRAIN_FORWARD),
        *(
            replace(case, label=f"train-backward-h{case.heads}" + "-shared" * (case.picks == "shared"))
            for case in _grid(backward, picks=("independent", "shared"), heads=(16, 64, 128))
        ),
        replace(backward, op="target", label="train-attention_target-h64"),
        replace(indexer, op="scores", label="train-indexer_scores"),
        scores,
        *(
            replace(case, **changes, label=f"{case.label}-{name}", baseline=replace(case, label="as usual"))
            for case in (usual, scores)
            for name, changes in _UNUSUAL.items()
        ),
    ]


SUITES = {
    "decode": _decode(),
    "prefill": _prefill(),
    "serving": _serving(),
    "models": _v41() + _other_widths(),
    "between": _between(),
    "scaling": _scaling(),
    "triton": _triton(),
    "train": _train(),
}


def select_cases(
    suites: Sequence[str], patterns: Sequence[str] = (), *, shrink: bool = False, seed: int = 0
) -> list[Case]:
    """The suites' cases whose names match a shell-style pattern; all of them if there is none."""
    listed = (case for suite in suites for case in (sweep(seed) if suite == SWEEP else SUITES[suite]))
    by_name = {case.name: case for case in (map(Case.shrunk, listed) if shrink else listed)}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in by_name):
            raise ValueError(f"no row of {' or '.join(suites)} matches {pattern!r}; --list shows their names")
    return [case for name, case in by_name.items() if any(fnmatchcase(name, each) for each in patterns or ("*",))]
