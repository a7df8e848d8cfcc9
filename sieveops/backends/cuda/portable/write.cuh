// Quantises a row, a chunk to a thread, and writes it into a cache of any format.
#pragma once
#include "portable/cache_view.cuh"

// What a writer reads besides its row. Loading it beside the row keeps a decode step to one round trip to memory.
struct Destination {
  i64 slot;
  float fixed_scale;
};

INLINE Destination load_destination(const CacheView& cache, const void* slots, int are_int64, i64 row) {
  const bool has_fixed_scale = cache.scales.count && !cache.write_group;
  return {load_index(slots, are_int64, row),
          has_fixed_scale ? *reinterpret_cast<const float*>(cache.scales.base) : 1.0f};
}

INLINE void write_field(const FieldView& field, uint2 place, int first, const Floats& floats) {
  store_chunk(field.of(place), field.type, first, field.count, codec::encode(floats, field.type));
}

// Whole warps call it, as the lanes under one scale find it by shuffles. Lanes past the row's end write nothing.
INLINE void write_chunk(const CacheView& cache, Destination destination, int column, Floats floats, bool is_live) {
  float scale = destination.fixed_scale;
  if (cache.write_group)
    scale =
        cache.rule.scale_for(largest_among(largest_magnitude(floats), cache.write_group / CHUNK), cache.scales.type);
  if (!is_live || !cache.holds(destination.slot) || column >= cache.values.count + cache.rope.count) return;

  const uint2 place = cache.place_of(destination.slot);
  if (column < cache.values.count) {
    if (cache.scales.count) divide(floats, scale, cache.rule.is_power_of_two);
    write_field(cache.values, place, column, floats);
    if (cache.write_group && column % cache.group == 0) {
      const u32 bits = codec::encode_element(scale, cache.scales.type);
      store_element(cache.scales.of(place), cache.scales.type, column / cache.group, bits);
    }
  } else {
    write_field(cache.rope, place, column - cache.values.count, floats);
  }
  if (column / CHUNK < cache.padding.count) cache.padding.of(place)[column / CHUNK] = 0;
}
