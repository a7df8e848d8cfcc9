// Divides vectors among teams of threads, each of which holds one chunk. teams.py describes the macros.
//
// A team is a power of two of adjacent lanes, or the whole block if a vector has more than 32 chunks. With heads, a
// block stays in one row and goes through its heads in passes; without, each of its teams has a row.
#pragma once
#include "include/memory.cuh"
#include "portable/chunks.cuh"

constexpr bool TEAM_IS_BLOCK = TEAM > 32;
constexpr int TEAMS = THREADS / TEAM;

// A vector is FRONT_WIDTH elements of `front`, then those of `back`, which has no heads. Strides are in bytes.
struct Vectors {
  const u8* front;
  const u8* back;
  i64 row_stride, head_stride, back_stride;
  i64 num_rows;
  int heads, passes;
};

// A thread's place. Spare teams work on zeros, since their lanes must stay for the shuffles.
struct Team {
  int column, first_head, end_head;
  i64 row;

  INLINE explicit Team(const Vectors& vectors) : column(threadIdx.x % TEAM * CHUNK) {
    const int number = TEAM_IS_BLOCK ? 0 : threadIdx.x / TEAM;
    if constexpr (HAS_HEADS) {
      const int first = blockIdx.y * vectors.passes * TEAMS;
      row = blockIdx.x, first_head = first + number, end_head = min(first + vectors.passes * TEAMS, vectors.heads);
    } else {
      const i64 own_row = static_cast<i64>(blockIdx.x) * TEAMS + number;
      row = min(own_row, vectors.num_rows - 1), first_head = 0, end_head = own_row == row;
    }
  }

  INLINE bool has(int head) const { return head < end_head; }

  // Whether the thread's channel i is among a vector's first `count`. The compiler settles the usual cases.
  INLINE bool is_before(int count, int i = 0) const {
    return count >= TEAM * CHUNK || column + (count % CHUNK ? i : 0) < count;
  }
};

// Gives every thread the reduction over its team.
template <class Combine>
INLINE float reduce_over_team(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32 && distance < TEAM; distance *= 2)
    value = combine(value, __shfl_xor_sync(FULL_WARP, value, distance));
  if constexpr (TEAM_IS_BLOCK) {
    __shared__ float of_warps[THREADS / 32];
    __syncthreads();
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, of_warps[warp]);
  }
  return value;
}

// Shows each thread's chunk to its team, and returns the start of the vector. All the block's threads call it.
INLINE const float* publish(const Team& team, const Floats& chunk) {
  __shared__ Floats staged[THREADS];
  __syncthreads();
  staged[threadIdx.x] = chunk;
  __syncthreads();
  return reinterpret_cast<const float*>(staged) + threadIdx.x * CHUNK - team.column;
}

// `load_aligned`, or zeros. Relaxed loads are issued in their order. The compiler would put a plain one off until its
// first use, and each such load would add a round trip to memory.
template <int BYTES>
INLINE Packed load_now(const u8* address, bool is_wanted) {
  Packed packed = {};
  u32* words = packed.words;
  if constexpr (BYTES == 8) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p ld.relaxed.cta.global.v2.b32 {%0, %1}, [%2];\n}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(address), "r"(+is_wanted)
                 : "memory");
  }
#pragma unroll
  for (int at = 0; at + 4 <= BYTES / 4; at += 4) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(words[at]), "+r"(words[at + 1]), "+r"(words[at + 2]), "+r"(words[at + 3])
                 : "l"(address + 4 * at), "r"(+is_wanted)
                 : "memory");
  }
  return packed;
}

// A thread's chunk of each head.
struct Input {
  static constexpr int SIZE = codec::size_of(TYPE);
  const Vectors& vectors;
  const Team& team;

  INLINE const u8* front(int head) const {
    return vectors.front + team.row * vectors.row_stride + head * vectors.head_stride;
  }

  INLINE const u8* back() const { return vectors.back + team.row * vectors.back_stride; }

  INLINE const u8* address(int head) const {
    const bool in_front = FRONT_WIDTH == WIDTH || team.column < FRONT_WIDTH;
    return (in_front ? front(head) : back() - FRONT_WIDTH * SIZE) + team.column * SIZE;
  }

  INLINE bool has(int head) const { return team.has(head) && team.is_before(WIDTH); }

  INLINE void prefetch(int head) const { memory::prefetch_if(address(head), has(head)); }

  INLINE Packed load(int head) const {
    if constexpr (ALIGNED) return load_now<CHUNK * SIZE>(address(head), has(head));
    else return has(head) ? load_joined(front(head), back(), TYPE, team.column, FRONT_WIDTH, WIDTH) : Packed{};
  }
};
