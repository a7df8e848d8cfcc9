"""Runs what other chips would run, on this GPU: their tile sizes, SM80's software fp8, and `cuda_sm100`'s source."""

import math
from unittest import mock

import pytest
import torch
import triton

import sieveops as so
from sieveops._conformance.case import FULL, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.runner import Runner
from sieveops.backends.cuda.sm100 import ON_HOPPER
from sieveops.backends.triton.lib.chips import CHIPS
from sieveops.backends.triton.lib.launch import device_for

# Only Hopper has both the shared memory for every chip's tiles and every instruction that they need.
pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

CASES = {case.name: case for case in all_cases()}
TILED = [
    "sparse_attention/format/fp8_ds_mla/any_scales",
    "sparse_attention/split_keys",
    "sparse_attention/format/bf16/decode",
    "sparse_attention/held/layered/bf16",
    "sparse_attention/format/fp8_ds_v4/decode",
    "indexer_logits/heads64/decode/8x5k",
    "indexer_logits/heads64/verify/ragged",
    "indexer_logits/as_if_alone/4",
    "indexer_topk/format/fp8_index/k2048",
]
OTHERS = [
    "sparse_attention/query/float32/fp8_ds_mla",
    "indexer_logits/format/int8_index_split",
    "sparse_attention/extra/fp8_ds_v41+fp4_ds_v41/ratio_2",
    "indexer_logits/format/fp4_index",
    "gather/layout/padded",
    "store/fused/model/deepseek_v32_key",
    "store/by_heart/fp4_ds_v41",
    "quantize_query/fused/model/deepseek_v41",
    "topk/starts/long",
    "topk/rows/133",
]
MATRIX_OPS = ["indexer_logits", "sparse_attention"]
# The chips that are left out share every figure with one of these.
DISTINCT = ["sm80", "sm89", "sm100", "gfx942", "gfx950"]
COMPILED = {chip: {} for chip in DISTINCT}


def compile_to_ptx(launch, chip):
    """An older chip's own PTX, which the driver translates for this one."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = False
        compiled = launch.compile(chip)
    compiled.kernel = compiled.asm["ptx"].encode()
    return compiled


@pytest.fixture
def posing(chip):
    device = device_for(torch.device("cuda", torch.cuda.current_device()))
    changes = {"chip": CHIPS[chip], "tuned": {}, "_compiled": COMPILED[chip]}
    if chip in ("sm80", "sm89"):
        changes["compile"] = lambda launch: compile_to_ptx(launch, chip)
    with mock.patch.multiple(device, **changes):
        yield


def assert_passes(name, backend):
    outcome = Runner("cuda").run(CASES[name], backend)
    assert outcome.status == "passed", "\n".join(outcome.details)


def test_distinct_chips_cover_all():
    figures = {chip._replace(name="") for chip in CHIPS.values()}
    assert figures == {CHIPS[name]._replace(name="") for name in (*DISTINCT, "sm90")}


@pytest.mark.parametrize("chip", DISTINCT)
@pytest.mark.parametrize("name", TILED + OTHERS)
def test_other_chip_passes(posing, chip, name):
    assert_passes(name, "triton")
    assert COMPILED[chip]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm80", "sm89"])
@pytest.mark.parametrize("name", [case.name for case in choose(all_cases(), FULL, MATRIX_OPS, []) if case.gpus < 2])
def test_every_product_on_older_tensor_cores(posing, name):
    assert_passes(name, "triton")


@pytest.mark.parametrize("chip", DISTINCT)
def test_every_e4m3_code_is_decoded_exactly(posing):
    codes = torch.arange(512, device="cuda").to(torch.uint8)
    finite = codes.where(codes & 0x7F != 0x7F, 0)
    cache = so.PagedCache.zeros("fp8_ds_mla", 1, 64, device="cuda")
    cache.planes[0][0, :2, :512] = torch.stack([finite, codes])
    cache.planes[0][0, :2, 512:528] = torch.ones(4, device="cuda").view(torch.uint8)
    slots = torch.tensor([[0], [1]], device="cuda")
    values = torch.stack([finite, codes]).view(torch.float8_e4m3fn).bfloat16()
    gathered = so.gather(cache, slots[:, 0], backend="triton")[:, :512]
    torch.testing.assert_close(gathered, values, rtol=0, atol=0, equal_nan=True)

    q = torch.zeros(2, 16, 576, dtype=torch.bfloat16, device="cuda")
    out = so.sparse_attention(q, cache, slots, 1.0, batch=None, backend="triton")
    assert torch.equal(out[0], values[0].expand(16, 512))
    assert math.isnan(out[1, 0, 0x7F])


@pytest.mark.parametrize("name", TILED)
def test_blackwell_source_passes(name):
    with mock.patch.dict("os.environ", {ON_HOPPER: "1"}):
        so.reload_env()
        try:
            assert_passes(name, "cuda_sm100")
        finally:
            so.reload_env()


@pytest.mark.parametrize("backend", ["triton", "cuda_sm100"])
@pytest.mark.parametrize("name", ["sparse_attention/split_keys", "indexer_topk/format/fp8_index/k2048"])
def test_stream_that_owns_part_of_the_gpu(env, backend, name):
    env(**{ON_HOPPER: "1"})
    assert_passes(name, backend)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        assert_passes(name, backend)
    torch.cuda.synchronize()
