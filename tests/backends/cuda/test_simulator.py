"""The simulator catches what its page says: each fault is planted in a kernel that is right without it."""

import contextlib

import pytest
import torch

from sieveops.backends.cuda import launch
from sieveops.backends.cuda.jit import KernelSpec
from sieveops.backends.cuda.params import POINTER, Struct
from tests.backends.cuda.simulator import KernelFault, simulated_h100

PARAMS = Struct("Params", rows=POINTER, out=POINTER)
# Squares a matrix of ones, half of which comes by a bulk copy and half by ordinary stores.
SOURCE = """
#include "include/copy.cuh"
#include "include/mbarrier.cuh"
#include "include/wgmma.cuh"

enum Fault { none, early, stray, misaligned, short_count, no_copy_wait, no_barrier, no_fence, reuse };
struct Params { const uint4* rows; float* out; };

extern "C" __global__ void square(const __grid_constant__ Params params) {
  __shared__ __align__(128) uint4 tile[128];
  __shared__ mbarrier::Barrier full;
  const int thread = threadIdx.x;
  if (thread == 0) mbarrier::init(full, 1);
  __syncthreads();
  if (FAULT != early) wait_for_inputs();
  if (thread == 0) {
    mbarrier::arrive_expecting(full, 1024);
    copy::bulk(shared_address(tile), params.rows, FAULT == short_count ? 512 : 1024, shared_address(&full));
  }
  const u8* from = reinterpret_cast<const u8*>(params.rows + thread + (FAULT == stray)) + 4 * (FAULT == misaligned);
  if (thread >= 64) tile[thread] = *reinterpret_cast<const uint4*>(from);
  if (FAULT != no_fence) copy::fence_async_proxy();
  if (FAULT != no_barrier) __syncthreads();
  if (FAULT != no_copy_wait) mbarrier::wait(full, 0);

  float sums[32] = {};
  const u64 operand = wgmma::descriptor(shared_address(tile), 128, 256, wgmma::Swizzle::none);
  wgmma::fence();
  wgmma::m64n64k16<codec::BF16>(sums, operand, operand);
  wgmma::commit();
  if (FAULT == reuse) *reinterpret_cast<volatile u32*>(tile + thread) = 0;
  wgmma::wait<0>();
  for (int at = 0; at < 32; ++at) params.out[32 * thread + at] = sums[at];
}
"""


@pytest.fixture(scope="module")
def is_right(tmp_path_factory):
    source = tmp_path_factory.mktemp("simulator") / "square.cu"
    source.write_text(SOURCE)

    def run(fault):
        rows, out = torch.ones(64, 16, dtype=torch.bfloat16), torch.zeros(4096)
        with simulated_h100():
            kernel = launch.load(KernelSpec(str(source), "square", PARAMS, (("FAULT", fault),)), -1)
            for _ in range(20):
                kernel.launch((1, 1, 1), 128, 0, PARAMS.fill(rows=rows.data_ptr(), out=out.data_ptr()))
                if not (out == 16).all():
                    return False
        return True

    return run


def test_the_kernel_without_a_fault_passes(is_right):
    assert is_right("none")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("early", r"before wait_for_inputs"),
        ("stray", r"outside every tensor, in warp 3 .*square.cu:\d+"),
        ("misaligned", "misaligned"),
        ("short_count", r"(?s)deadlock.*warp 3.*mbarrier.cuh:\d+"),
        ("no_fence", "no proxy fence"),
        ("reuse", "written while a wgmma"),
    ],
)
def test_a_fault_is_named(is_right, fault, message):
    with pytest.raises(KernelFault, match=message):
        is_right(fault)


@pytest.mark.parametrize("fault", ["no_copy_wait", "no_barrier"])
def test_a_race_does_not_pass(is_right, fault):
    with contextlib.suppress(KernelFault):
        assert not is_right(fault)
