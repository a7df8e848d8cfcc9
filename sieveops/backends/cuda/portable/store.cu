// store: quantises rows and writes them into a cache of any format.
//
// A thread takes 8 elements of one row, and the lanes under one scale find it by shuffles. The slot and the values are
// loaded together, so a decode step costs one round trip to memory; long inputs are bound by bandwidth.
#include "portable/cache_view.cuh"
#include "portable/quantize.cuh"

struct Params {
  CacheView cache;
  const void* slots;
  const u8* values;
  const u8* rope;
  i64 values_stride, rope_stride;  // in bytes
  i64 num_rows;
  int values_width, rope_width;
  codec::Element type;
  int slots_are_int64;
  int threads_per_row;  // a multiple of the lanes under one scale
};

// The caller may part values from rope anywhere. What neither covers is zero.
INLINE Packed load_input(const Params& params, i64 row, int column) {
  const u8* values = params.values + row * params.values_stride;
  const u8* rope = params.rope + row * params.rope_stride;
  const int rope_column = column - params.values_width;
  const bool in_rope = rope_column >= 0;
  Packed packed = load_chunk(in_rope ? rope : values, params.type, in_rope ? rope_column : column,
                             in_rope ? params.rope_width : params.values_width);
  if (!in_rope && rope_column > -CHUNK) {
    const Packed rest = load_chunk(rope, params.type, rope_column, params.rope_width);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) packed.words[i] |= rest.words[i];
  }
  return packed;
}

extern "C" __global__ void store(const __grid_constant__ Params params) {
  const CacheView& cache = params.cache;
  const i64 own_row = thread_number() / params.threads_per_row;
  const int column = (thread_number() - own_row * params.threads_per_row) * CHUNK;
  const i64 row = min(own_row, params.num_rows - 1);  // spare lanes stay for the shuffles
  const bool is_value = column < cache.values.count;
  wait_for_inputs();
  allow_next_kernel();

  const i64 slot = load_slot(params.slots, params.slots_are_int64, row);
  const bool has_fixed_scale = cache.scales.count && !cache.write_group;
  float scale = has_fixed_scale ? *reinterpret_cast<const float*>(cache.scales.base) : 1.0f;
  Floats floats = codec::decode(load_input(params, row, column), params.type);
  if (cache.write_group)
    scale = choose_scale(largest_magnitude(floats), cache.write_group / CHUNK, cache.values.type, cache.scales.type);
  if (own_row != row || !cache.holds(slot)) return;

  const uint2 place = cache.place_of(slot);
  if (is_value && cache.scales.count) divide(floats, scale, cache.write_group && cache.values.type == codec::E4M3);
  const FieldView& field = is_value ? cache.values : cache.rope;
  const int first = is_value ? column : column - cache.values.count;
  store_chunk(field.of(place), field.type, first, field.count, codec::encode(floats, field.type));
  if (is_value && cache.write_group && column % cache.group == 0) {
    const u32 bits = codec::encode_element(scale, cache.scales.type);
    store_element(cache.scales.of(place), cache.scales.type, column / cache.group, bits);
  }
  if (column / CHUNK < cache.padding.count) cache.padding.of(place)[column / CHUNK] = 0;
}
