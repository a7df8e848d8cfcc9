// Divides vectors among teams of threads. A thread holds one chunk each of AT_ONCE heads of one row.
//
// A team is a power of two of adjacent lanes, or the whole block if a vector has more than 32 chunks. With ALIGNED the
// input is bf16, and every chunk is whole and on a 16-byte boundary. Results do not depend on either macro.
#pragma once
#include "include/memory.cuh"
#include "portable/chunks.cuh"

constexpr int LARGEST_TEAM = 512;  // as in teams.py

// A vector is `front_width` elements of `front`, then those of `back`, which has no heads. Strides are in bytes.
struct Vectors {
  const u8* front;
  const u8* back;
  i64 row_stride, head_stride, back_stride;
  i64 num_rows;
  int heads, front_width, width;
  codec::Element type;
  int team_size;
  int teams_per_row;
};

using Chunks = Floats[AT_ONCE];

// A thread's place. Spare teams repeat the last row, since their lanes must stay for the shuffles.
struct Team {
  int size, column, first_head, head_step, heads;
  i64 row;

  INLINE explicit Team(const Vectors& vectors) : size(vectors.team_size), head_step(vectors.teams_per_row) {
    const u64 number = is_block() ? blockIdx.x : thread_number() >> (__ffs(size) - 1);
    const i64 own_row = number / static_cast<u32>(head_step);
    column = (is_block() ? threadIdx.x : threadIdx.x & (size - 1)) * CHUNK;
    first_head = number - own_row * head_step;
    row = min(own_row, vectors.num_rows - 1);
    heads = own_row == row ? vectors.heads : 0;
  }

  INLINE bool is_block() const { return size > 32; }
  INLINE int head(int index) const { return first_head + index * head_step; }
  INLINE bool has(int index) const { return head(index) < heads; }

  // Leaves in every thread the reduction over its team of each of `values`.
  template <class Combine>
  INLINE void reduce(float (&values)[AT_ONCE], Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= size) return;
#pragma unroll
      for (float& value : values) value = combine(value, __shfl_xor_sync(FULL_WARP, value, distance));
    }
    if (!is_block()) return;
    __shared__ float of_warps[LARGEST_TEAM / 32][AT_ONCE];  // one for each `Combine`
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index)
      if (lane_index() == 0) of_warps[threadIdx.x / 32][index] = values[index];
    __syncthreads();
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
      values[index] = of_warps[0][index];
      for (int warp = 1; warp < size / 32; ++warp) values[index] = combine(values[index], of_warps[warp][index]);
    }
  }
};

// A chunk of floats on a 16-byte boundary, or zeros.
INLINE Packed load_aligned(const u8* address, codec::Element type, bool is_wanted) {
  const uint4* quads = reinterpret_cast<const uint4*>(address);
  const uint4 low = is_wanted ? quads[0] : uint4{}, high = is_wanted && type == codec::FP32 ? quads[1] : uint4{};
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// A thread's chunks of the input, on their way from memory.
struct Input {
  const Vectors& vectors;
  const Team& team;
  Packed packed[AT_ONCE];

  INLINE codec::Element type() const { return ALIGNED ? codec::BF16 : codec::as_float(vectors.type); }

  INLINE const u8* front(int index) const {
    return vectors.front + team.row * vectors.row_stride + team.head(index) * vectors.head_stride;
  }

  INLINE const u8* back() const { return vectors.back + team.row * vectors.back_stride; }

  INLINE const u8* address(int index) const {
    const int size = codec::size_of(type()), past = team.column - vectors.front_width;
    return AT_ONCE > 1 || past < 0 ? front(index) + team.column * size : back() + past * size;
  }

  INLINE bool has(int index) const { return team.has(index) && team.column < vectors.width; }

  INLINE void prefetch() const { memory::prefetch_if(address(0), has(0)); }

  INLINE void load() {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
      if constexpr (ALIGNED) packed[index] = load_aligned(address(index), type(), has(index));
      else if (!has(index)) packed[index] = {};
      else packed[index] = load_joined(front(index), back(), type(), team.column, vectors.front_width, vectors.width);
    }
  }

  INLINE void decode(Chunks& chunks) const {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) chunks[index] = codec::decode(packed[index], type());
  }
};
