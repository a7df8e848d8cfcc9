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

extern "C" __global__ __launch_bounds__(LARGEST_TEAM) void transform(const __grid_constant__ Params params) {
  const Vectors& vectors = params.vectors;
  const Team team(vectors);
  Chunks chunks;
  load_transformed<true>(vectors, params.steps, team, chunks, [] {});
  if (team.column >= vectors.width) return;

#pragma unroll
  for (int index = 0; index < AT_ONCE; ++index) {
    if (!team.has(index)) continue;
    u8* out = params.out + team.row * params.row_stride + team.head(index) * params.head_stride;
    if constexpr (ALIGNED) {
      const Packed packed = codec::encode(chunks[index], codec::BF16);
      const u32* words = packed.words;
      reinterpret_cast<uint4*>(out)[team.column / CHUNK] = {words[0], words[1], words[2], words[3]};
    } else {
      const codec::Element type = codec::as_float(vectors.type);
      store_chunk(out, type, team.column, vectors.width, codec::encode(chunks[index], type));
    }
  }
}
