// transform: normalises and rotates vectors, and writes them in their own type.
//
// A thread writes only the chunks that it has read, so the output may be the input.
#include "portable/steps.cuh"

struct Params {
  Vectors vectors;
  Steps steps;
  u8* out;
  i64 row_stride, head_stride;  // in bytes
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void transform(const __grid_constant__ Params params) {
  const Team team(params.vectors);
  const auto write = [&](int head, const Floats& chunk, int) {
    if (!team.has(head) || !team.is_before(WIDTH)) return;
    u8* out = params.out + team.row * params.row_stride + head * params.head_stride;
    const Packed packed = codec::encode(chunk, TYPE);
    if constexpr (ALIGNED) store_aligned<CHUNK * Input::SIZE>(out + team.column * Input::SIZE, packed);
    else store_chunk(out, TYPE, team.column, WIDTH, packed);
  };
  for_each_transformed(params.vectors, params.steps, team, [](int) { return 0; }, write);
}
