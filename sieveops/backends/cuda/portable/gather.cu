// gather: dequantises rows of a cache of any format.
//
// A thread takes 8 elements of one row. A decode step costs two round trips to memory, for the slot and then for its
// elements and scale together; long inputs are bound by bandwidth.
#include "portable/cache_view.cuh"

struct Params {
  CacheView cache;
  const void* slots;
  u8* out;
  i64 out_stride;  // in bytes
  i64 num_rows;
  codec::Element type;
  int slots_are_int64;
  int threads_per_row;
};

INLINE Floats read_chunk(const CacheView& cache, uint2 place, int column) {
  const bool is_value = column < cache.values.count, is_scaled = is_value && cache.scales.count;
  const FieldView& field = is_value ? cache.values : cache.rope;
  const u32 scale_bits = is_scaled ? load_element(cache.scales.of(place), cache.scales.type, column / cache.group) : 0;
  const int first = is_value ? column : column - cache.values.count;
  Floats floats = codec::decode(load_chunk(field.of(place), field.type, first, field.count), field.type);
  if (is_scaled) {
    const float scale = codec::decode_element(scale_bits, cache.scales.type);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) floats.at[i] *= scale;
  }
  return floats;
}

extern "C" __global__ void gather(const __grid_constant__ Params params) {
  const CacheView& cache = params.cache;
  const i64 row = thread_number() / params.threads_per_row;
  const int column = (thread_number() - row * params.threads_per_row) * CHUNK;
  wait_for_inputs();
  allow_next_kernel();
  if (row >= params.num_rows) return;

  const i64 slot = load_index(params.slots, params.slots_are_int64, row);
  const Floats floats = cache.holds(slot) ? read_chunk(cache, cache.place_of(slot), column) : Floats{};
  const int dim = cache.values.count + cache.rope.count;
  const codec::Element type = codec::as_float(params.type);
  store_chunk(params.out + row * params.out_stride, type, column, dim, codec::encode(floats, type));
}
