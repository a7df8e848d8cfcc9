// The 16-bit operands of both products, and their swizzled lines in shared memory.
#pragma once
#include "include/wgmma.cuh"
#include "sm90/backward/problem.cuh"

constexpr int WARPGROUP = 128;
constexpr int LINE_CHANNELS = 64, LINE_BYTES = 128;
constexpr int ATOM_BYTES = 8 * LINE_BYTES;

using wgmma::swizzled;
