"""Binds every call that the backends make against each recorded torch_npu release."""

import pytest
import torch

import sieveops as so
from tests.backends.ascend import scenes
from tests.backends.ascend.npu import Npu
from tests.backends.ascend.simulator import on_cpu, on_wheel
from tests.backends.ascend.simulator.schemas import RELEASES

pytestmark = pytest.mark.skipif(bool(on_wheel.SOC), reason="needs an environment without torch_npu")


@pytest.mark.parametrize(
    ("release", "cann"), [("2.9.0", "8.5.0"), ("2.10.0.post4", "9.1.0"), ("2.13.0", "9.0.0"), ("2.14.0", "9.1.0")]
)
@pytest.mark.parametrize("chip", ["a2", "a5"])
def test_every_call_binds(chip, release, cann):
    torch.manual_seed(0)
    reached = set()
    with on_cpu.simulate(chip, RELEASES[release], cann) as kernels:
        npu = Npu(chip, "cpu", kernels.launches)

        def run(*args, **kwargs):
            npu.verify(*args, **kwargs)
            reached.update(launch.op for launch in npu.launches)

        for format in ("int8_ascend_mla", "bf16_split"):
            arguments, batch = scenes.attention(format, k=8)
            for options in (
                {},
                {"return_lse": True},
                {"plain_topk": True},
                {"plain_topk": True, "sink": torch.ones(4)},
            ):
                run(so.sparse_attention, *arguments, batch=batch, **options)
        used_the_vendors_sinks = npu.launches[0].layout == "PA_BSND"
        for format in ("bf16", "int8_index_split"):
            cache, batch = scenes.mixed_batch(format, dim=128)
            run(so.indexer_topk, *scenes.index_query(cache, 6), cache, batch, 8)
        run(so.merge_partials, torch.randn(2, 1, 1, 8), torch.randn(2, 1, 1))
        so.store(cache, torch.randn(1, 128), scenes.ints([0]))
        reached.add(npu.launches[-1].op)
    assert len(reached) == (6 if chip == "a2" else 5)  # A5 merges with PyTorch ops
    assert used_the_vendors_sinks == (chip == "a5" and release in ("2.13.0", "2.14.0"))
