// A cache of any format, as its Layout describes it.
#pragma once
#include "portable/quantize.cuh"

// `count` adjacent elements of each token. Strides are in bytes, and a field that the format lacks has count 0.
struct FieldView {
  u8* base;
  i64 page_stride, token_stride;
  codec::Element type;
  int count;

  INLINE u8* of(uint2 place) const { return base + place.x * page_stride + place.y * token_stride; }
};

struct CacheView {
  FieldView values, rope, scales, padding;
  int page_size, num_slots;
  int group;        // values under one scale
  int write_group;  // values from which a writer chooses one scale; 0 if it chooses none
  ScaleRule rule;

  // The page and offset of a slot inside the cache.
  INLINE uint2 place_of(i64 slot) const {
    const u32 page = static_cast<u32>(slot) / page_size;
    return {page, static_cast<u32>(slot) - page * page_size};
  }

  INLINE bool holds(i64 slot) const { return slot >= 0 && slot < num_slots; }
};
