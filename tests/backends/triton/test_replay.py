"""A replayed call launches just what the op's function would, and what cannot be replayed runs whole."""

from functools import partial

import pytest
import torch

from sieveops._conformance import builders as build
from sieveops._conformance.cases import tiny_calls
from sieveops.backends.cuda.sm100 import attention_kernel
from sieveops.backends.triton import TritonBackend, implementation
from sieveops.backends.triton.lib import internals, replay
from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.lib.launch import Device, Launch
from sieveops.dispatch import ToSlotsCall
from tests.backends.triton.gate.checks import checked_call

# These zero their sums with PyTorch, so they run whole each time.
UNREPLAYED = ("sparse_attention_backward", "indexer_scores_backward")
CALLS = {op: builder for op, builder in tiny_calls().items() if TritonBackend().implements(op)} | {
    "split attention": partial(build.sparse_attention, lengths=(300, 9), k=256, rope=64, sink=True),
    "two caches": partial(build.sparse_attention, format="fp8_ds_v4", extra={}),
    "shared top-k": partial(build.topk, width=50000, lengths=(50000, 7)),
    "gather": partial(build.gather, format="fp8", dim=64),
}


def flatten(value):
    if isinstance(value, tuple):
        return [leaf for each in value for leaf in flatten(each)]
    if isinstance(value, internals.TensorDescriptor):
        return [value.base.data_ptr(), value.shape, value.strides]
    return [value.data_ptr() if isinstance(value, torch.Tensor) else value]


class Log(Device):
    """Lists each launch's kernel, grid and arguments, with addresses for tensors."""

    def __init__(self):
        super().__init__(CHIPS["sm90"], multiprocessors=100)
        self.launches, self.replays, self.tensors = [], 0, []

    def loaded(self, launch):
        return launch.kernel.__name__

    def run(self, launch):
        self.launches.append((self.loaded(launch), launch.grid, flatten((*launch.arguments, *launch.constants))))

    def launcher_of(self, name, grid):
        def launch(stream, arguments):
            self.replays += 1
            self.launches.append((name, grid, flatten(arguments)))

        return launch


@pytest.fixture
def log(monkeypatch):
    device = Log()
    monkeypatch.setattr(internals, "launcher_of", device.launcher_of)
    monkeypatch.setattr(replay, "current_raw_stream", lambda index: 0)
    return device


def assert_replays(function, first, second, log, monkeypatch):
    replayer = replay.Replayer(function, first, log)
    replayer(first)
    log.launches.clear()
    arena = torch.empty(32 << 20, dtype=torch.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda size, **_: arena[:size])
        replayer(second)
    replayed, log.launches = log.launches, []
    function(second, log)
    assert log.replays == (0 if first.op in UNREPLAYED else len(replayed))
    assert len(replayed) == len(log.launches) > 0
    if first.op in UNREPLAYED:
        return
    scratch = range(arena.data_ptr(), arena.data_ptr() + arena.numel())
    for (*got, got_arguments), (*want, want_arguments) in zip(replayed, log.launches, strict=True):
        pairs = zip(got_arguments, want_arguments, strict=True)
        assert got == want
        assert [(a, b) for a, b in pairs if a != b and not (type(a) is int and a in scratch)] == []


@pytest.mark.parametrize("name", CALLS)
def test_every_op_is_replayed_at_new_addresses(name, log, monkeypatch):
    (contract, first), (_, second) = checked_call(CALLS[name]), checked_call(CALLS[name])
    assert_replays(implementation(contract.name), first, second, log, monkeypatch)


def test_descriptors_move_with_their_tensors(log, monkeypatch):
    first, second = (checked_call(CALLS["split attention"])[1] for _ in range(2))
    assert_replays(attention_kernel.sparse_attention, first, second, log, monkeypatch)


def slots_call(positions, out):
    return ToSlotsCall(positions=positions, batch=None, cache=None, out=out)


def passing(*tensors):
    return Launch(attention_kernel._persistent_kernel, (1,), tensors)


def test_one_tensor_given_twice_is_not_taken_for_the_rule(log):
    a, b = torch.zeros(4), torch.zeros(4)
    replayer = replay.Replayer(
        lambda call, device: device.run(passing(call.positions, call.out)), slots_call(a, a), log
    )
    pairs = [(a, a), (b, b), (a, b), (b, a), (a, a)]
    for pair in pairs:
        replayer(slots_call(*pair))
    assert [arguments for _, _, arguments in log.launches] == [flatten(pair) for pair in pairs]
    assert log.replays == 3


def test_another_alignment_is_recorded_apart(log):
    buffer, out = torch.zeros(16), torch.zeros(4)

    def function(call, device):
        device.run(passing(call.positions, call.positions.data_ptr() % 16))

    replayer = replay.Replayer(function, slots_call(buffer[:4], out), log)
    for start in (0, 1, 4, 5):
        replayer(slots_call(buffer[start : start + 4], out))
    assert ([arguments[1] for _, _, arguments in log.launches], log.replays) == ([0, 4, 0, 4], 2)


def free_scratch(call):
    call.out.new_empty(4)
    return call.out.new_empty(4)


FOREIGN = torch.zeros(4)
UNREPEATABLE = {
    "in place": lambda call: call.out.new_empty(4).zero_(),
    "assigned": lambda call: call.out.__setitem__(0, 1) or call.out,
    "out=": lambda call: torch.neg(call.out, out=call.out),
    "copied": lambda call: call.out.clone(),
    "joined": lambda call: torch.cat([call.out, call.out]),
    "read": lambda call: call.out[0].item(),
    "foreign": lambda call: FOREIGN,
    "freed": free_scratch,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_function_that_does_more_than_launch_runs_each_time(name, log):
    call = slots_call(torch.zeros(4), torch.zeros(4))
    replayer = replay.Replayer(lambda call, device: device.run(passing(UNREPEATABLE[name](call))), call, log)
    for _ in range(3):
        replayer(call)
    assert (len(log.launches), log.replays) == (3, 0)
