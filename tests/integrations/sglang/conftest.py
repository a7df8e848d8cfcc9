"""But for test_switch.py, these tests run only under ci/engine-sglang, as they change the whole process."""

import multiprocessing
import os
import traceback

import pytest
import torch

if not os.environ.get("TEST_SGLANG"):
    collect_ignore = ["test_engine.py", "test_start_up.py", "test_steps.py"]
else:
    os.environ.update(
        # Without these SGLang looks outside the machine for its own address, and for the model.
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        # These keep it from its compiled kernels.
        SGLANG_FORCE_FUSED_OP_BACKEND="torch",
        SGLANG_DISABLE_DSA_INDEXER_FUSION="1",
        SGLANG_ENABLE_JIT_DEEPGEMM="0",
        TORCHDYNAMO_DISABLE="1",
        SGLANG_USE_CPU_ENGINE="0" if torch.cuda.is_available() else "1",
    )
    from tests.integrations.sglang import absent

    absent.install()
    from tests.integrations.sglang import stand_ins

    stand_ins.install()


@pytest.fixture
def in_a_new_process(monkeypatch):
    """Gives what a function returns in a fork of this process, where the switch is on and SGLang is still stock."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    if torch.cuda.is_available():
        pytest.skip("a process that has seen a GPU cannot fork: set CUDA_VISIBLE_DEVICES to nothing")
    assert not HookRegistry._patched, "test_steps.py loads the plugin into this process, and so must run last"
    monkeypatch.setenv("SIEVEOPS_SGLANG", "1")
    context = multiprocessing.get_context("fork")

    def run(function, *arguments):
        def report():
            try:
                sender.send((True, function(*arguments)))
            except BaseException:
                sender.send((False, traceback.format_exc()))

        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=report)
        child.start()
        sender.close()
        succeeded, result = receiver.recv()
        child.join()
        assert succeeded, result
        return result

    return run
