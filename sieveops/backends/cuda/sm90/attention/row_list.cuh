// A list of rows, or of groups of rows, that one kernel leaves for another: its length, and then its entries.
#pragma once
#include "include/warp.cuh"

// Whole warps call these two.
INLINE int list_length(const int* list) { return warp::uniform(list[0]); }
INLINE int list_entry(const int* list, u32 index) { return warp::uniform(list[1 + index]); }

// Entries appended by several blocks lie in any order, which changes no row's result.
INLINE void append_run(int* list, int first, int count) {
  int* entries = list + 1 + atomicAdd(list, count);
#pragma unroll 1
  for (int i = 0; i < count; ++i) entries[i] = first + i;
}
