// store: quantises rows and writes them into a cache of any format.
//
// A thread takes 8 elements of one row, and the lanes under one scale find it by shuffles. The slot and the values are
// loaded together, so a decode step costs one round trip to memory; long inputs are bound by bandwidth.
#include "portable/write.cuh"

struct Params {
  CacheView cache;
  const void* slots;
  const u8* values;
  const u8* rope;
  i64 values_stride, rope_stride;  // in bytes
  i64 num_rows;
  int values_width, width;  // past the width, a row is zeros
  codec::Element type;
  int slots_are_int64;
  int threads_per_row;  // a multiple of the lanes under one scale
};

extern "C" __global__ void store(const __grid_constant__ Params params) {
  const CacheView& cache = params.cache;
  const i64 own_row = thread_number() / params.threads_per_row;
  const int column = (thread_number() - own_row * params.threads_per_row) * CHUNK;
  const i64 row = min(own_row, params.num_rows - 1);  // spare lanes stay for the shuffles
  wait_for_inputs();
  allow_next_kernel();

  const Destination destination = load_destination(cache, params.slots, params.slots_are_int64, row);
  const u8* values = params.values + row * params.values_stride;
  const u8* rope = params.rope + row * params.rope_stride;
  const codec::Element type = codec::as_float(params.type);
  const Packed packed = load_joined(values, rope, type, column, params.values_width, params.width);
  write_chunk(cache, destination, column, codec::decode(packed, type), own_row == row);
}
