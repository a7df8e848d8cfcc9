"""The peers' bindings, over stand-ins that refuse what the real libraries refuse."""

from types import SimpleNamespace

import pytest
import torch

import sieveops as so
from sieveops.bench import libraries, peers, trial
from sieveops.bench.case import Case
from sieveops.bench.inputs import Pools
from sieveops.bench.libraries import DEEP_GEMM, FLASH_MLA, SGLANG, VLLM_FLASH_MLA
from sieveops.bench.run import run_case
from sieveops.conformance import oracle
from tests.backends.vendor import stand_ins

CPU = Pools(torch.device("cpu"))
BUILDS = [FLASH_MLA, VLLM_FLASH_MLA]
STEPS = [f"DeepGEMM+SGLang+{build}" for build in BUILDS]


def topk_transform_paged(scores, lengths, table, picks, page_size, plan, positions):
    assert plan[:-1, 0].equal(lengths), "stale plan"
    chosen = oracle.topk(scores, picks.shape[1], lengths=lengths)[0].flip(1).long()  # in no particular order
    if table is not None:
        slots = table.gather(1, chosen.clamp(min=0) // page_size) * page_size + chosen % page_size
        chosen = slots.where(chosen >= 0, -1)
    picks.copy_(chosen)


def topk_transform_ragged(scores, lengths, starts, offsets, picks):
    picks.copy_(oracle.topk(scores, picks.shape[1], lengths=lengths)[0].flip(1) + offsets[:, None])


def sparse_prefill_fwd(q, kv, indices, scale, value_dim, sink, counts, out):
    return stand_ins.attended(q, so.PagedCache("bf16", kv), indices[:, 0], scale, sink, heads=(8, 16, 32, 64, 128))


def sparse_decode_fwd(q, kv, indices, counts, sink, schedule, splits, extra, extra_indices, extra_counts, width, scale):
    schedule = schedule or SimpleNamespace(made_for=None)
    results = stand_ins.flash_mla_with_kvcache(
        q, kv, None, None, width, schedule, None, scale, False, True, indices, use_legacy=True
    )
    return *results, schedule, splits


@pytest.fixture
def loaded(monkeypatch):
    """The stand-ins by the benchmark's names, with the CPU taken for a GPU."""
    vendors = stand_ins.install(monkeypatch)
    sglang = stand_ins.module_of("sglang", topk_transform_paged, topk_transform_ragged)
    sglang.topk_plan = lambda lengths, plan, threshold: plan[:-1, 0].copy_(lengths)
    found = {SGLANG: sglang, VLLM_FLASH_MLA: stand_ins.module_of("vllm", sparse_prefill_fwd, sparse_decode_fwd)}
    for name, library in found.items():
        monkeypatch.setitem(libraries._LOADERS, name, lambda library=library: library)
    monkeypatch.setattr(trial, "rivals_of", lambda case, *_: {k: (v, case) for k, v in peers.find_peers(case).items()})
    monkeypatch.setattr(trial, "_ROUNDS", 1)
    libraries.load.cache_clear()
    yield {DEEP_GEMM: vendors.deep_gemm, FLASH_MLA: vendors.flash_mla, **found}
    libraries.load.cache_clear()


def measure(case):
    (record,) = run_case(case.shrunk(), ["auto"], CPU)
    return record


@pytest.mark.parametrize(
    ("case", "names"),
    [
        *((Case("step", rows_each=rows, heads=16), STEPS) for rows in (1, 3, 4)),
        *((Case("logits", rows_each=rows), [DEEP_GEMM]) for rows in (3, 32)),
        (Case("logits", rows_each=32, packed=True), [DEEP_GEMM]),
        *((Case("topk", rows_each=rows, scores="tied"), [SGLANG]) for rows in (1, 32)),
        (Case("indexer_topk", rows_each=32), ["DeepGEMM+SGLang"]),
        (Case("attention", heads=12, format="fp8_ds_v4"), BUILDS),
        (Case("attention", heads=12, format="bf16"), BUILDS),
        (Case("attention", rows_each=32, heads=8, picks="shared"), BUILDS),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_peer_does_the_rows_work_and_the_fastest_is_reported(loaded, case, names):
    record = measure(case)
    assert (record.error, record.peer_error, list(record.peer_times)) == (None, None, names)
    assert record.peer_microseconds == record.peer_times[record.peer] == min(record.peer_times.values())


def test_a_wrong_peer_is_named_and_does_not_count_however_fast(loaded):
    loaded[VLLM_FLASH_MLA].sparse_prefill_fwd = lambda q, *_: [q[..., :512]]
    record = measure(Case("attention", heads=16, format="bf16"))
    assert (record.peer, record.error) == (FLASH_MLA, None)
    assert record.peer_error.startswith(f"{VLLM_FLASH_MLA}: Mismatch")


def test_deep_gemm_runs_with_dependent_launch(loaded):
    settings = []
    loaded[DEEP_GEMM].set_pdl = settings.append
    assert libraries.describe_libraries()[DEEP_GEMM] == "2.5.0"
    assert settings == [True]


def test_without_sglang_the_reason_is_given_and_torch_stands_in(loaded, monkeypatch):
    monkeypatch.setitem(libraries._LOADERS, SGLANG, libraries._load_sglang)
    monkeypatch.delenv(libraries.TOPK_VARIABLE, raising=False)
    assert libraries.describe_libraries()[SGLANG] == "missing (SIEVEOPS_SGLANG_TOPK is not set)"
    record = measure(Case("topk"))
    assert (record.peer, record.peer_error) == ("torch.topk", None)
    assert measure(Case("step", heads=16)).peer is None
