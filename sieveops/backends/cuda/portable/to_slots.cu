// to_slots: maps positions to slots, and what a row does not see to -1.
//
// A warp takes a tile of one row. A decode step costs two round trips to memory, for the positions and then the table.
#include "include/batch.cuh"
#include "portable/row_tiles.cuh"

struct Params {
  BatchView batch;
  const int* positions;
  int* out;  // may be `positions`
  i64 positions_stride, out_stride;
  int width;
};

extern "C" __global__ void to_slots(const __grid_constant__ Params params) {
  const RowTile tile = tile_of_warp(params.width);
  wait_for_inputs();
  allow_next_kernel();
  if (tile.row >= params.batch.num_rows) return;

  const int* source = params.positions + tile.row * params.positions_stride;
  int positions[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) positions[i] = tile.column(i) < params.width ? source[tile.column(i)] : -1;
  const RowView row = view_row(params.batch, tile.row);
  Location places[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) places[i] = locate(params.batch, row, positions[i]);
  int* out = params.out + tile.row * params.out_stride;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (tile.column(i) < params.width)
      out[tile.column(i)] = places[i].page < 0 ? -1 : places[i].page * params.batch.page_size + places[i].offset;
  }
}
