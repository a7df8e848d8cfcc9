// What passes between the three launches of balanced attention.
#pragma once
#include "include/common.cuh"

// Where one worker's keys end and the next one's begin: after so many of a row's columns in each source.
struct alignas(16) Boundary {
  int row;
  u32 columns[2];

  INLINE bool is_inside_row() const { return columns[0] | columns[1]; }
};

// A balanced launch's boundaries, and the results for the pieces of rows. A worker has at most two such pieces.
struct Scratch {
  static constexpr int DIM = 512;  // of the values
  Boundary* boundaries;
  u16* outs;
  float *lses, *maxima;

  INLINE Scratch(u8* memory, int workers, int heads) {
    const i64 cells = 2ll * workers * heads;
    boundaries = reinterpret_cast<Boundary*>(memory);
    outs = reinterpret_cast<u16*>(boundaries + workers + 1);
    lses = reinterpret_cast<float*>(outs + cells * DIM), maxima = lses + cells;
  }

  INLINE static int slot(int worker, bool continues_row) { return 2 * worker + !continues_row; }
};
