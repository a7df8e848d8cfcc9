// A slice of a group's heads in shared memory: for each piece, 16 lines of queries and 16 of output gradients.
//
// Each 8 lines have their atoms side by side, one for each 64 channels. Among each 16 channels the even pairs come
// first, so that a thread's sums are of four adjacent channels.
#pragma once
#include "include/memory.cuh"
#include "sm90/backward/operands.cuh"

constexpr int THREADS = 2 * WARPGROUP;
constexpr int SLICE_ATOMS = SLICE_DIM / LINE_CHANNELS;
constexpr int STEP_BYTES = 2 * SLICE_ATOMS * ATOM_BYTES;  // 16 lines
constexpr int STEPS = 2 * GROUP_PIECES;
constexpr int PIECES_IN_FLIGHT = 8;
static_assert(KEY_DIM % SLICE_DIM == 0);

struct Piece {
  int row_in_group, row, first_head;

  INLINE Piece(const Params& params, int group, int index)
      : row_in_group(index >> row_piece_shift(params)),
        row((group << params.row_shift) + row_in_group),
        first_head((index - (row_in_group << row_piece_shift(params))) * PIECE_HEADS) {}
};

// A NaN or an infinity would reach the keys that only the other rows pick, through factors of 0. It still reaches its
// own row's, as it has spoilt their factors.
INLINE u32 finite_or_zero(u32 pair) {
  constexpr u32 EXPONENTS = OPERAND == codec::FP16 ? 0x7c007c00 : 0x7f807f80;
  u32 overflowed = (pair & EXPONENTS) + (0x80008000 - EXPONENTS);
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(overflowed));  // spreads each half's top bit
  return pair & ~overflowed;
}

// For the whole block, which takes a piece at a time.
INLINE void load_heads(const Params& params, int group, int first_channel, u8* lines) {
  const int line = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const bool is_query = line < PIECE_HEADS;
  const Vectors source = is_query ? params.q : params.grad_output;
  const int channels = (is_query ? KEY_DIM : VALUE_DIM) - first_channel;
  const u32 even = line / 8 * SLICE_ATOMS * ATOM_BYTES + swizzled(line % 8, chunk & ~1) + chunk % 2 * 8;
#pragma unroll 1
  for (int first = 0; first < GROUP_PIECES; first += PIECES_IN_FLIGHT, lines += PIECES_IN_FLIGHT * 2 * STEP_BYTES) {
    uint4 chunks[PIECES_IN_FLIGHT][SLICE_ATOMS];
#pragma unroll
    for (int i = 0; i < PIECES_IN_FLIGHT; ++i) {
      const Piece piece(params, group, first + i);
      const int head = piece.first_head + line % PIECE_HEADS;
      const u16* const own = source.at(piece.row, head) + first_channel + chunk * 8;
      const bool exists = piece.row < params.rows && head < params.heads;
#pragma unroll
      for (int atom = 0; atom < SLICE_ATOMS; ++atom)
        chunks[i][atom] = memory::load_if(own + atom * LINE_CHANNELS, exists && atom * LINE_CHANNELS < channels);
    }
#pragma unroll
    for (int i = 0; i < PIECES_IN_FLIGHT; ++i) {
#pragma unroll
      for (int atom = 0; atom < SLICE_ATOMS; ++atom) {
        const uint4 pairs = chunks[i][atom];
        u8* const place = lines + i * 2 * STEP_BYTES + atom * ATOM_BYTES;
        *reinterpret_cast<uint2*>(place + even) = {finite_or_zero(pairs.x), finite_or_zero(pairs.z)};
        *reinterpret_cast<uint2*>(place + (even ^ 16)) = {finite_or_zero(pairs.y), finite_or_zero(pairs.w)};
      }
    }
  }
}
