// What the three kernels of the attention's backward share: a run of rows, and the scratch that they hand on.
//
// A *piece* is 16 heads of one row, and a *group* is the neighbouring rows that make up 16 pieces. A group's *union*
// has a *slot* for each key that any of its rows picks. A row's *columns* are its distinct keys, in the union's order.
#pragma once
#include "include/common.cuh"

constexpr int VALUE_DIM = 512;
constexpr int TILE = 64;  // columns, or slots
constexpr int PIECE_HEADS = 16;
constexpr int PIECE_SHIFT = 4, GROUP_PIECES = 1 << PIECE_SHIFT;
constexpr int SPAN = 16;  // the slots that one word of `places` describes

// A tensor of [rows, heads, channels] in 16 bits, aligned to 16 bytes.
struct Vectors {
  const u16* data;
  i64 row_stride, head_stride;

  INLINE const u16* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Scratch {
  // [groups, GROUP_PIECES, columns, 4]: what a piece's queries and output gradients are multiplied by in a key's
  // gradient. Those are the dots' gradients and the softmax weights, as a quad holds them for two steps of a product.
  uint4* factors;
  int* row_keys;    // [rows, columns], and -1 to the end of the last tile
  float* repeats;   // [rows, columns]: how often the row picks that key, and 0 to the end of the last tile
  int* row_tiles;   // [rows], each at least 1
  int* union_keys;  // [groups, slots]
  // [groups, slots / SPAN, rows of a group]: a bit for each slot that the row picks, and above them the first's column.
  u32* places;
  int* bounds;  // [groups, parts + 1]: part p of a union has the keys that leave p when divided by `parts`
};

// Tensors with rows begin at the run's first.
struct Params {
  Vectors q, output, grad_output;
  const u16* kv;
  const int* indices;
  const int* counts;  // or null, as are the next two
  const float* sink;
  const float* grad_lse;
  const float* lse;
  i64 key_stride, index_stride, grad_lse_stride, lse_stride;
  u16* grad_q;
  float* grad_kv;
  float* delta;
  Scratch scratch;
  float scale;
  int rows, heads, width, num_keys;
  int row_shift;       // a group has 2^row_shift rows
  int columns, slots;  // the most that there can be, in whole tiles
  int parts;
  int part_words, window_words;  // of the bitmap of keys: in a part, and in shared memory at a time
};

INLINE int row_piece_shift(const Params& params) { return PIECE_SHIFT - params.row_shift; }
