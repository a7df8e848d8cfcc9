"""The compile gate: every Triton kernel compiles for each chip with no GPU, fits its memories and holds its opcode.

`make test` takes Hopper's most demanding configurations, `make test-chips` the other chips', and `make test-full` all.
"""

import re
import subprocess
from functools import partial

import pytest
import torch
import triton

from sieveops._conformance import builders as build
from sieveops._conformance.builders import BF16, FP16, FP32
from sieveops._conformance.cases import all_cases, tiny_calls
from sieveops._conformance.scenes import INDEX_FORMATS, KV_FORMATS
from sieveops._conformance.trial import Trial
from sieveops._data.formats import FORMATS
from sieveops._ops.explain import bind
from sieveops.backends.triton import implementation
from sieveops.backends.triton.attention import kernels as attention_kernels
from sieveops.backends.triton.lib.chips import CHIPS, chip_for
from sieveops.backends.triton.lib.launch import Device
from sieveops.backends.triton.logits import kernels as logits_kernels

TENSOR_MEMORY_COLUMNS = 512
MATRIX_OPS = ("indexer_logits", "indexer_topk", "sparse_attention")


def attending(**params):
    return partial(build.sparse_attention, lengths=(3,), k=2, **params)


def scoring(**params):
    return partial(build.indexer_logits, lengths=(3,), **params)


def case(name):
    return next(each.body for each in all_cases() if each.name == name)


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
    "store/fused": case("store/fused/model/deepseek_v41_key"),
    "gather": build.gather,
    "quantize_query/fused": case("quantize_query/fused/model/deepseek_v41/hadamard"),
    "quantize_query": partial(build.quantize_query, rows=1),
}
DEMANDING |= {op: call for op, call in tiny_calls().items() if op not in DEMANDING and op not in MATRIX_OPS}
# Where these come closest to a limit, or take a tile of their own.
QUICK_ONLY_ON = {
    "store/fused": ("sm80",),
    "quantize_query/fused": ("sm80",),
    "attention/plain": ("sm89",),
    "attention/few_heads": ("sm90", "sm100"),
    "logits/widest": ("sm89", "gfx942"),
}
THE_REST = {
    "transform/gathered_pairs": case("transform/edge/halves_far_apart"),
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
        kind, rows = (
            {"e4m3": "Q", "int8": "I"}.get(launch.constants[1].operand.value.name, "H"),
            launch.constants[1].keys,
        )
    else:
        return None
    if chip.startswith("gfx"):
        return {"H": r"v_mfma_f32\w+_b?f16", "Q": r"v_mfma\w+_(fp8|f8f6f4)", "I": "v_mfma_i32"}[kind]
    if rows >= 64 and chip == "sm90":
        return f" {kind}GMMA"
    return f" UTC{kind}MMA" if rows >= 64 and chip == "sm100" and kind != "I" else f"{kind}MMA"


def faults_of(launch, chip, opcodes, folder):
    compiled, faults = launch.compile(chip), []
    if compiled.metadata.shared > chip_for(chip).shared_bytes:
        faults.append(f"takes {compiled.metadata.shared} bytes of shared memory")
    if (getattr(compiled.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
        faults.append(f"takes {compiled.metadata.tmem_size} columns of tensor memory")
    if re.search(r"xf32, #ttg.dot_op<[^>]*kWidth = [48]", compiled.asm["ttgir"]) and chip.startswith("sm"):
        faults.append("lays out an fp32 operand as bytes, which Triton 3.6 gets wrong")
    code = machine_code(compiled, folder) if opcodes else ""
    return faults + [f"lacks {opcode.strip()}" for opcode in opcodes if not re.search(opcode, code)]


def configurations(is_wanted, chips=CHIPS, quick_chips=CHIPS):
    for chip in chips:
        for name, builder in {**DEMANDING, **THE_REST}.items():
            if is_wanted(name.partition("/")[0]):
                is_quick = name in DEMANDING and chip in QUICK_ONLY_ON.get(name, quick_chips)
                marks = [pytest.mark.slow] if not is_quick else [] if chip == "sm90" else [pytest.mark.chips]
                yield pytest.param(chip, builder, id=f"{chip}-{name}", marks=marks)


def assert_compiles(chip, builder, folder):
    contract, record = checked_call(builder)
    launches = launches_of(implementation(contract.name), record, CHIPS[chip])
    assert launches
    for launch in launches:
        opcode = matrix_opcode(launch, chip)
        faults = faults_of(launch, chip, [opcode] if opcode else [], folder)
        assert not faults, f"{launch.kernel.__name__} {' and '.join(faults)}"
