import asyncio
import logging
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import sieveops as so
from sieveops._dispatch.hardware import Hardware, probe
from sieveops._dispatch.prepared import Prepared
from sieveops._dispatch.selection import select
from sieveops._ops.catalog import OPS
from sieveops.dispatch import Combination, Support

SCORES = torch.arange(8.0).view(2, 4)
PARTS = ("indexer_logits", "topk")


@pytest.fixture
def runner(add_backend):
    """Gives a function that runs `topk` twice, and says who ran it, having checked that `explain` agrees."""

    def run(**options):
        add_backend.log.clear()
        for _ in range(2):
            assert so.topk(SCORES, 1, **options).tolist() == [[3], [3]]
        (name,) = {name for name, _ in add_backend.log} or {"torch"}
        assert so.explain(so.topk, SCORES, 1, **options).backend == name
        return name

    return run


def test_the_highest_priority_that_supports_the_call_wins(add_backend, runner):
    assert runner() == "torch"
    add_backend("low", answer=Support.yes(1))
    add_backend("unable", answer=Support.no("needs 64 heads"))
    assert runner() == "low"
    add_backend("high", answer=Support.yes(9), features=frozenset())
    assert runner() == "high"
    assert runner(lengths=torch.tensor([4, 4], dtype=torch.int32)) == "low"  # "high" declares no such feature


def test_overrides_in_order_of_strength(add_backend, runner, env):
    for name in "abcd":
        add_backend(name)
    env(SIEVEOPS_BACKEND="a")
    assert runner() == "a"
    env(SIEVEOPS_BACKEND_TOPK="b")
    assert runner() == "b"
    with so.use_backend("c"):
        assert (runner(), runner(backend="d"), runner(backend="auto"), runner(backend="")) == ("c", "d", "torch", "c")
        with so.use_backend("a"):
            assert runner() == "a"
    assert runner() == "b"
    env(SIEVEOPS_BACKEND_TOPK=" ")
    assert runner() == "a"


def test_variables_are_read_again_only_on_request(add_backend, runner, monkeypatch):
    add_backend("a")
    monkeypatch.setenv("SIEVEOPS_BACKEND", "a")
    assert runner() == "torch"
    so.reload_env()
    assert runner() == "a"


@pytest.mark.parametrize(
    ("value", "chosen"),
    [(" My-Slow ", "my_slow"), ("my", "my_fast"), ("unable, my_slow", "my_slow"), ("unable,auto", "torch")],
)
def test_names_families_and_lists(add_backend, runner, value, chosen):
    add_backend("my_slow", answer=Support.yes(-5), family="my")
    add_backend("my_fast", family="my")
    add_backend("unable", answer=Support.no("never"))
    assert runner(backend=value) == chosen


def test_a_plugins_name_is_matched_by_the_same_rules(add_backend):
    add_backend("My-Chip")
    assert so.explain(so.topk, SCORES, 1, backend="my_chip").backend == "My-Chip"


def test_unknown_names(env):
    with pytest.raises(ValueError, match=r"unknown backend 'cudda'; known: .*torch"):
        so.topk(SCORES, 1, backend="cudda")
    with pytest.raises(ValueError, match="use_backend names the unknown"), so.use_backend("cudda"):
        pass
    with pytest.warns(RuntimeWarning, match="SIEVEOPS_BACKEND_TOP_K names no op"):
        env(SIEVEOPS_BACKEND_TOP_K="torch", SIEVEOPS_BACKEND="cudda")
    with pytest.raises(ValueError, match="SIEVEOPS_BACKEND names the unknown"):
        so.topk(SCORES, 1)


def test_a_forced_backend_that_declines_raises_with_every_reason(add_backend):
    add_backend("unable", answer=Support.no("needs 64 heads", "needs fp8"))
    with pytest.raises(so.UnsupportedError, match=r"(?s)could: torch.*needs 64 heads; needs fp8"):
        so.topk(SCORES, 1, backend="unable")
    explanation = so.explain(so.topk, SCORES, 1, backend="unable")
    (candidate,) = (each for each in explanation.candidates if each.name == "unable")
    assert (explanation.backend, candidate.supported) == (None, False)
    assert candidate.reasons == ("needs 64 heads", "needs fp8")


def test_only_broad_overrides_pass_over_an_op_that_is_not_implemented(add_backend, runner, env):
    add_backend("other", ops=("gather",))
    env(SIEVEOPS_BACKEND="other")
    with so.use_backend("other"):
        assert runner() == "torch"
    env(SIEVEOPS_BACKEND_TOPK="other")
    with pytest.raises(so.UnsupportedError, match="does not implement topk"):
        so.topk(SCORES, 1)


def test_use_backend_holds_for_one_thread_and_one_task(add_backend, runner):
    add_backend("a")
    seen = []
    with so.use_backend("a"):
        thread = threading.Thread(target=lambda: seen.append(runner()))
        thread.start()
        thread.join()

    async def run_on(name):
        with so.use_backend(name):
            await asyncio.sleep(0)
            return runner()

    async def both():
        return await asyncio.gather(run_on("a"), run_on(None))

    assert seen + asyncio.run(both()) == ["torch", "a", "torch"]


def test_overriding_a_part_turns_a_fused_form_off(add_backend, make_calls, env):
    op, arguments = make_calls()["indexer_topk"]
    add_backend("fused", ops=PARTS, answer=Support.yes(5), indexer_topk=lambda *_: add_backend.log.append("whole"))
    add_backend("picker")
    op(**arguments)
    assert add_backend.log == ["whole"]
    env(SIEVEOPS_BACKEND_TOPK="picker")
    op(**arguments)
    assert add_backend.log[1:] == [("fused", "indexer_logits"), ("picker", "topk")]
    explanation = so.explain(op, **arguments)
    assert explanation.backend == "fused+picker"
    assert "part topk on cpu: picker (SIEVEOPS_BACKEND_TOPK='picker')" in str(explanation)


def test_a_failure_at_run_time_is_raised(add_backend):
    add_backend("faulty", answer=Support.yes(5), topk=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        so.topk(SCORES, 1)


def test_a_broken_predicate_is_a_reason(add_backend):
    add_backend("faulty", supports_combination=lambda *_: 1 / 0)
    add_backend("absent", supports_combination=lambda *_: __import__("no_such_kernels"))
    with pytest.warns(RuntimeWarning, match="broken backend 'faulty'"):
        table = str(so.explain(so.topk, SCORES, 1))
    assert "topk on cpu: torch" in table
    assert "No module named 'no_such_kernels'" in table


def test_explain_runs_nothing_and_checks_its_arguments(make_calls):
    op, arguments = make_calls()["store"]
    before = arguments["cache"].planes[0].clone()
    assert so.explain(op, **arguments).backend == "torch"
    assert torch.equal(arguments["cache"].planes[0], before)
    with pytest.raises(ValueError, match="k must be at least 0"):
        so.explain(so.topk, SCORES, -1)
    with pytest.raises(TypeError, match="op must be one of the op functions"):
        so.explain(torch.topk, SCORES, 1)


def test_dropping_to_torch_on_an_accelerator_warns_once(caplog):
    with caplog.at_level(logging.WARNING, "sieveops"):
        for k in (1, 2):
            select(Combination("topk", Hardware("odd_chip", "odd"), torch.float32, torch.int32, k=k), None)
    (message,) = caplog.messages
    assert "topk runs on the slow torch backend on odd_chip" in message


def test_a_cached_selection_asks_no_backend(make_calls, device, monkeypatch):
    _, arguments = make_calls(device)["sparse_attention"]
    combination = so.explain(so.sparse_attention, **arguments).combination
    assert combination.hardware == probe(arguments["q"].device)
    chosen = select(combination, None)
    monkeypatch.setattr("sieveops._dispatch.selection.resolve", None)
    assert select(combination, None) is chosen


def test_a_repeated_call_is_neither_checked_nor_described_again(make_calls, monkeypatch):
    op, arguments = make_calls()["sparse_attention"]
    want, _ = op(**arguments)
    for step in ("check", "describe"):
        monkeypatch.setattr(OPS["sparse_attention"], step, None)
    assert torch.equal(op(**make_calls()["sparse_attention"][1])[0], want)


def test_a_launch_is_prepared_once_for_each_set_of_shapes_and_strides(add_backend):
    prepared, ran = [], []

    @Prepared
    def gather(call):
        prepared.append(call.cache.fields.values.stride())
        return lambda call: ran.append(call.cache)

    add_backend("mine", ops=(), gather=gather)
    planes = [torch.zeros(2, 128).as_strided((2, 4, 8), (128, step, 1)) for step in (16, 16, 32)]
    caches = [so.PagedCache("fp32", plane) for plane in planes]
    for cache in caches:
        so.gather(cache, torch.tensor([0]), backend="mine")
    assert (prepared, ran) == ([(128, 16, 1), (128, 32, 1)], caches)


def test_installed_plugins_load_lazily_and_import_is_light(tmp_path):
    (tmp_path / "plugins-1.dist-info").mkdir()
    (tmp_path / "plugins-1.dist-info/METADATA").write_text("Name: plugins\nVersion: 1\n")
    (tmp_path / "plugins-1.dist-info/entry_points.txt").write_text("[sieveops]\nbad = missing\ngood = good\n")
    (tmp_path / "good.py").write_text(
        "from sieveops.dispatch import Backend, Support, hookimpl\n"
        "class Good(Backend):\n"
        "    name = 'good'\n"
        "    def supports_combination(self, combination): return Support.yes(1)\n"
        "    def topk(self, call): call.out.fill_(7)\n"
        "@hookimpl\n"
        "def sieveops_backends(): return [Good()]\n"
    )
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r})\n"
        "import torch; before = set(sys.modules)\n"
        "import sieveops\n"
        "assert 'good' not in sys.modules\n"
        "print(sieveops.topk(torch.zeros(1, 1), 1).item())\n"
        "loaded = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "assert not loaded & {'triton', 'cuda', 'torch_npu', 'transformers', 'pytest'}, loaded\n"
        "assert not torch.cuda.is_initialized()\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(so.__file__).parents[1], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "7\n"), done.stderr
    assert "skips the broken plugin 'bad'" in done.stderr
