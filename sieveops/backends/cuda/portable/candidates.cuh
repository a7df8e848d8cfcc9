// Which position each column of a row's logits scores: its own number, or one inside the row's listed blocks.
#pragma once
#include "include/batch.cuh"

struct BlockList {
  const int* blocks;  // null if every block is listed, in order
  i64 stride;
  int block_size;
  int width;  // of the logits

  // The block at this place in the row's list. It is negative for none.
  INLINE int block_number(i64 row, u32 place) const { return blocks ? blocks[row * stride + place] : place; }

  // The same for the block that a column lies in, which may be outside the logits.
  INLINE int block_at(i64 row, u32 column) const {
    return column < static_cast<u32>(width) ? block_number(row, column / block_size) : -1;
  }

  // A column's position, given its `block_at`. It is -1 for no block, and past int32.
  INLINE int position_in(int block, u32 column) const {
    const u64 position = static_cast<i64>(block) * block_size + column % block_size;
    return position <= 0x7fffffff ? static_cast<int>(position) : -1;
  }

  INLINE int position_of(i64 row, u32 column) const { return position_in(block_at(row, column), column); }

  // The columns that a row of this length may see.
  INLINE u32 columns_of(int length) const { return blocks ? width : min(length, width); }
};
