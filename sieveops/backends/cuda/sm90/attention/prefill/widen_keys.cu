// widen_keys: copies the placed requests' quantised keys into the scratch as bf16. A warp takes four keys; bandwidth
// bounds it. FP4_RECORDS says which of the two microscaled codecs the cache holds.
#include "sm90/attention/prefill/placement.cuh"
#include "sm90/attention/widening.cuh"

constexpr int THREADS = 256;
constexpr int KEYS = 4;
constexpr int LANE_DIM = 16;

struct WidenParams {
  KeySource source;
  Placement placement;
  const int* readers;  // a list: if it is empty, nothing is widened. May be null
  uint4* out;
};

INLINE Location location_of(const WidenParams& params, int key) {
  const BatchView& batch = params.source.batch;
  if (!batch.table) return split_by_page(batch, key);
  const int request = count_up_to(params.placement.ends, params.placement.requests, key);
  const RowView view = {request, batch.limit, 0, batch.table + request * batch.table_stride};
  return locate(batch, view, key - params.placement.firsts[request]);
}

INLINE uint4 widened(u32 low, u32 high, float scale) {
  codec::Floats floats = codec::decode({low, high}, FP4_RECORDS ? codec::E2M1 : codec::E4M3);
#pragma unroll
  for (int i = 0; i < codec::CHUNK; ++i) floats.at[i] *= scale;
  const codec::Packed packed = codec::encode(floats, codec::BF16);
  return {packed.words[0], packed.words[1], packed.words[2], packed.words[3]};
}

// A lane's part of a key.
struct Piece {
  uint4 values = {}, plain = {};
  u32 scale = 0;

  INLINE void load(const u8* record, int to_scales, int lane) {
    if constexpr (FP4_RECORDS) {
      Run<true> run;
      run.read(record + run.codes_byte(lane), record + run.scale_byte(lane));
      values.x = run.codes.x, values.z = run.codes.y, scale = run.scale;
    } else if (lane < FP8_DIM / LANE_DIM) {
      const u8* scales = record + (SCALES_APART ? to_scales : FP8_DIM);
      const int group = lane * LANE_DIM / SCALE_DIM;
      values = reinterpret_cast<const uint4*>(record)[lane];
      scale = SCALE_ELEMENT == codec::FP32 ? reinterpret_cast<const u32*>(scales)[group] : scales[group];
    }
    if (lane < (KEY_DIM - FP8_DIM) / 8) plain = reinterpret_cast<const uint4*>(record + PLAIN_OFFSET)[lane];
  }

  INLINE void store(uint4* row, int lane) const {
    if (lane < FP8_DIM / LANE_DIM) {
      const float factor = codec::decode_element(scale, FP4_RECORDS ? codec::E4M3 : SCALE_ELEMENT);
      row[2 * lane] = widened(values.x, values.y, factor);
      row[2 * lane + 1] = widened(values.z, values.w, factor);
    }
    if (lane < (KEY_DIM - FP8_DIM) / 8) row[FP8_DIM / 8 + lane] = plain;
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void widen_keys(const __grid_constant__ WidenParams params) {
  const int lane = lane_index(), warps = gridDim.x * (THREADS / 32);
  wait_for_inputs();
  allow_next_kernel();
  if (params.readers && list_length(params.readers) == 0) return;
  const int total = params.placement.ends[params.placement.requests - 1];
  for (int first = (blockIdx.x * (THREADS / 32) + warp_index()) * KEYS; first < total; first += warps * KEYS) {
    const Location at = location_of(params, min(first + lane % KEYS, total - 1));
    if (at.page < 0) *params.placement.has_hole = 1;
    const u64 own_record = reinterpret_cast<u64>(record_at(params.source, at));
    Piece pieces[KEYS];
#pragma unroll
    for (int key = 0; key < KEYS; ++key) {
      const u8* record = reinterpret_cast<const u8*>(__shfl_sync(FULL_WARP, own_record, key));
      const int to_scales = __shfl_sync(FULL_WARP, distance_to_scales(params.source, at), key);
      if (record) pieces[key].load(record, to_scales, lane);
    }
#pragma unroll
    for (int key = 0; key < KEYS; ++key)
      if (first + key < total) pieces[key].store(params.out + static_cast<i64>(first + key) * (KEY_DIM / 8), lane);
  }
}
