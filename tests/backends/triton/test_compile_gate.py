"""Every Triton kernel compiles for each chip with no GPU, fits its memories and holds its matrix opcode."""

import re
import subprocess
from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sieveops._conformance import builders as build
from sieveops._conformance.builders import BF16, FP16, FP32
from sieveops._conformance.cases import tiny_calls
from sieveops._conformance.scenes import INDEX_FORMATS, KV_FORMATS
from sieveops._conformance.trial import Trial
from sieveops._data.elements import E4M3
from sieveops._data.formats import FORMATS
from sieveops._dispatch.hardware import KNOWN_HARDWARE
from sieveops._ops.explain import bind
from sieveops.backends.cuda.sm100 import attention, attention_kernel, logits, logits_kernel
from sieveops.backends.triton import implementation
from sieveops.backends.triton.attention import kernels as attention_kernels
from sieveops.backends.triton.lib.chips import CHIPS, chip_for
from sieveops.backends.triton.lib.launch import Device
from sieveops.backends.triton.logits import kernels as logits_kernels

TENSOR_MEMORY_COLUMNS = 512
MATRIX_OPS = ("indexer_logits", "indexer_topk", "sparse_attention")
BLACKWELL = {
    "indexer_logits": (logits, logits_kernel.indexer_logits),
    "sparse_attention": (attention, attention_kernel.sparse_attention),
}


def attending(**params):
    return partial(build.sparse_attention, lengths=(3,), k=2, **params)


def scoring(**params):
    return partial(build.indexer_logits, lengths=(3,), **params)


# Each kernel at the size that takes the most shared memory, and the attention and logits that models run.
DEMANDING = {
    "attention/quantized": attending(heads=128, value_dim=576, extra={}),
    "attention/plain": attending(heads=128, value_dim=576, format="bf16"),
    "attention/few_heads": attending(heads=16),
    "attention/general": attending(dtype=FP32),
    "logits/fp8": scoring(rows=4),
    "logits/widest": scoring(format="bf16", heads=128),
    "logits/general": scoring(dtype=FP32),
    "topk": partial(build.topk, width=30000),
    "merge_topk": build.merge_topk,
    "merge_partials": build.merge_partials,
    "store": partial(build.store, format="fp8_ds_v4"),
    "gather": build.gather,
    "quantize_query": partial(build.quantize_query, rows=1),
}
DEMANDING |= {op: call for op, call in tiny_calls().items() if op not in DEMANDING and op not in MATRIX_OPS}
# Where these come closest to a limit, or take a tile of their own.
QUICK_ONLY_ON = {
    "attention/plain": ("sm89",),
    "attention/few_heads": ("sm90", "sm100"),
    "logits/widest": ("sm89", "gfx942"),
}
THE_REST = {
    **{f"attention/{name}/{heads}": attending(format=name, heads=heads) for name in KV_FORMATS for heads in (16, 128)},
    **{f"attention/{name}/fp16": attending(format=name, heads=128, dtype=FP16) for name in ("fp8_ds_mla", "fp8_ds_v4")},
    **{f"attention/{name}/576": attending(format=name, heads=128, value_dim=576) for name in ("fp8", "bf16_split")},
    **{
        f"logits/{name}/{heads}x{rows}": scoring(format=name, heads=heads, rows=rows)
        for name in (*INDEX_FORMATS, "bf16")
        for heads, rows in ((32, 4), (64, 1), (64, 4), (128, 4))
    },
    **{f"logits/query/{dtype}": scoring(dtype=dtype, rows=4) for dtype in (BF16, FP16, torch.int8)},
    **{f"logits/out/{dtype}": scoring(out_dtype=dtype, page_size=128) for dtype in (BF16, FP16)},
    **{f"logits/dim/{dim}": scoring(dim=dim) for dim in (32, 64)},
    **{f"{op.__name__}/{name}": partial(op, format=name) for op in (build.store, build.gather) for name in FORMATS},
    **{f"topk/{dtype}": partial(build.topk, width=30000, dtype=dtype) for dtype in (BF16, FP16)},
}


class Recorder(Device):
    def __init__(self, chip):
        super().__init__(chip, multiprocessors=100)
        self.launches = []

    def run(self, launch):
        self.launches.append(launch)


def checked_call(builder):
    """The op's contract, and the record that it would hand to a backend."""
    call = builder(Trial("triton", torch.device("cpu"), "gate"))
    contract, record = bind(call.op, (), call.arguments)
    contract.check(record)
    contract.allocate(record)
    contract.normalize(record)
    return contract, record


def launches_of(function, record, chip):
    recorder = Recorder(chip)
    function(record, recorder)
    return recorder.launches


def machine_code(compiled, folder):
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", folder / "kernel.cubin"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def matrix_opcode(launch, chip):
    """A pattern for the instruction that the launch's products should become."""
    if launch.kernel in (attention_kernels.general_kernel, logits_kernels.general_kernel):
        return "MMA|v_mfma"
    if launch.kernel is attention_kernels.tiled_kernel:
        kind, rows = "H", launch.constants[1].heads
    elif launch.kernel is logits_kernels.tiled_kernel:
        kind, rows = {"fp8e4nv": "Q", "int8": "I"}.get(launch.constants[1].operand.name, "H"), launch.constants[1].keys
    else:
        return None
    if chip.startswith("gfx"):
        return {"H": r"v_mfma_f32\w+_b?f16", "Q": r"v_mfma\w+_(fp8|f8f6f4)", "I": "v_mfma_i32"}[kind]
    if rows >= 64 and chip == "sm90":
        return f" {kind}GMMA"
    return f" UTC{kind}MMA" if rows >= 64 and chip == "sm100" and kind != "I" else f"{kind}MMA"


def faults_of(launch, chip, opcodes, folder):
    target = GPUTarget("hip", chip, 64) if chip.startswith("gfx") else GPUTarget("cuda", int(chip[2:]), 32)
    compiled, faults = launch.compile(target), []
    if compiled.metadata.shared > chip_for(chip).shared_bytes:
        faults.append(f"takes {compiled.metadata.shared} bytes of shared memory")
    if (getattr(compiled.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
        faults.append(f"takes {compiled.metadata.tmem_size} columns of tensor memory")
    if re.search(r"xf32, #ttg.dot_op<[^>]*kWidth = [48]", compiled.asm["ttgir"]) and target.backend == "cuda":
        faults.append("lays out an fp32 operand as bytes, which Triton 3.6 gets wrong")
    code = machine_code(compiled, folder) if opcodes else ""
    return faults + [f"lacks {opcode.strip()}" for opcode in opcodes if not re.search(opcode, code)]


def configurations(chips, quick_chips, prefixes=""):
    for chip in chips:
        for name, builder in {**DEMANDING, **THE_REST}.items():
            if name.startswith(prefixes):
                is_quick = name in DEMANDING and chip in QUICK_ONLY_ON.get(name, quick_chips)
                marks = [] if is_quick else [pytest.mark.slow]
                yield pytest.param(chip, builder, id=f"{chip}-{name}", marks=marks)


def blackwell_configurations():
    for each in configurations(("sm100", "sm103"), ("sm100",), ("attention/", "logits/")):
        chip, builder = each.values
        contract, record = checked_call(builder)
        if not BLACKWELL[contract.name][0].objections(contract.combination(record, KNOWN_HARDWARE[chip])):
            yield each


@pytest.mark.parametrize(("chip", "builder"), list(configurations(CHIPS, CHIPS)))
def test_triton_kernel(chip, builder, tmp_path):
    contract, record = checked_call(builder)
    launches = launches_of(implementation(contract.name), record, CHIPS[chip])
    assert launches
    for launch in launches:
        opcode = matrix_opcode(launch, chip)
        assert faults_of(launch, chip, [opcode] if opcode else [], tmp_path) == [], launch.kernel.__name__


@pytest.mark.parametrize(("chip", "builder"), list(blackwell_configurations()))
def test_blackwell_kernel(chip, builder, tmp_path):
    """Each must use TMA, and tcgen05 on tiles of 128 rows."""
    contract, record = checked_call(builder)
    launch = launches_of(BLACKWELL[contract.name][1], record, chip_for(chip))[0]
    is_fp8 = record.q.dtype == E4M3 and not launch.constants[0].group
    assert faults_of(launch, chip, ["UTMALDG", "UTCQMMA" if is_fp8 else "UTCHMMA"], tmp_path) == []
    tiles = launch.compile(GPUTarget("cuda", int(chip[2:]), 32)).asm["ttgir"]
    assert "blockM = 128" in tiles


def test_gate_catches_a_tile_that_is_too_large_and_a_missing_opcode(tmp_path):
    _, record = checked_call(scoring(format="bf16"))
    greedy = CHIPS["sm89"]._replace(logits=CHIPS["sm89"].logits._replace(keys=512, warps=8, stages=7))
    (launch,) = launches_of(implementation("indexer_logits"), record, greedy)
    too_large, missing = faults_of(launch, "sm89", ["HGMMA"], tmp_path)
    assert too_large.endswith("bytes of shared memory")
    assert missing == "lacks HGMMA"


@pytest.mark.parametrize(
    ("name", "has_e4m3", "shared_bytes"),
    [("sm86", False, 101_376), ("sm103", True, 232_448), ("sm121", True, 101_376), ("gfx90a", False, 65_536)],
)
def test_unlisted_chip_gets_a_relative_that_asks_for_no_more(name, has_e4m3, shared_bytes):
    assert (chip_for(name).has_e4m3, chip_for(name).shared_bytes) == (has_e4m3, shared_bytes)
