// Which position each column of a row's logits scores: its own number, or one inside the row's listed blocks.
#pragma once
#include "include/batch.cuh"

struct BlockList {
  const int* blocks;  // null if every block is listed, in order
  i64 stride;
  int block_size;
  int width;  // of the logits

  // Where the block at this place in the row's list begins. It is negative for no block.
  INLINE i64 first_position(i64 row, u32 number) const {
    return static_cast<i64>(blocks ? blocks[row * stride + number] : static_cast<int>(number)) * block_size;
  }

  // -1 for a column outside the logits, where no block is listed, and past int32.
  INLINE int position_of(i64 row, u32 column) const {
    if (column >= static_cast<u32>(width)) return -1;
    const u32 number = column / block_size;
    const u64 position = first_position(row, number) + (column - number * block_size);
    return position <= 0x7fffffff ? static_cast<int>(position) : -1;
  }

  // The columns that a row of this length may see.
  INLINE u32 columns_of(int length) const { return blocks ? width : min(length, width); }
};
