// refine_lse: works out again, in fp64, each lse near 0 of a row with few keys.
//
// The tensor cores round their sums towards zero, which moves a score by about 1e-6 of itself. Where the scores'
// weights add up to 1, that is a large share of the lse. A block takes a row, and nearly always ends after reading its
// lses.
#include "sm90/attention/widening.cuh"

constexpr int THREADS = 256;
constexpr int MOST_KEYS = 32;
constexpr float NEAR_ZERO = 0.25f;
constexpr int COLUMNS_AT_ONCE = 4 * THREADS;

struct Key {
  const u8 *record, *scales;
  u64 order;  // by cache and column

  INLINE double at(const Params& params, int dim) const {
    if (is_fp4(params, order >> 32)) {
      const u32 code = record[dim / 2] >> dim % 2 * 4, scale = record[Run<true>::scale_byte(dim / 16)];
      return codec::e2m1_to_float(code) * codec::decode_element(scale, codec::E4M3);
    }
    if (dim >= FP8_DIM)
      return codec::decode_element(reinterpret_cast<const u16*>(record + PLAIN_OFFSET)[dim - FP8_DIM], OPERAND);
    const int group = dim / SCALE_DIM;
    const u32 scale = SCALE_ELEMENT == codec::FP32 ? reinterpret_cast<const u32*>(scales)[group] : scales[group];
    return static_cast<double>(codec::decode_element(record[dim], codec::E4M3)) *
           codec::decode_element(scale, SCALE_ELEMENT);
  }
};

// Lists the row's keys in any order, and returns their number, or more than MOST_KEYS.
INLINE int find_keys(const Params& params, int row, Key (&keys)[MOST_KEYS]) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int which = 0; which < params.num_sources; ++which) {
    const KeySource& source = params.sources[which];
    const RowView view = view_row(source.batch, row);
    const u32 columns = columns_of(source, view, row);
    for (u32 first = 0; first < columns; first += COLUMNS_AT_ONCE) {
      bool has_too_many = false;
      for (u32 column = first + threadIdx.x; column < first + COLUMNS_AT_ONCE; column += THREADS) {
        const Location at = locate(source.batch, view, position_in_column(source, row, column, columns));
        const u8* const record = record_at(source, at);
        const int place = record ? atomicAdd(&count, 1) : -1;
        has_too_many |= place >= MOST_KEYS;
        if (!record || has_too_many) continue;
        const u8* const scales = record + (SCALES_APART ? distance_to_scales(source, at) : FP8_DIM);
        keys[place] = {record, scales, static_cast<u64>(which) << 32 | column};
      }
      if (__syncthreads_or(has_too_many)) return MOST_KEYS + 1;
    }
  }
  return count;
}

INLINE double weight_of(const Params& params, int row, int head, const Key& key) {
  double dot = 0;
#pragma unroll 6
  for (int dim = lane_index(); dim < KEY_DIM; dim += 32)
    dot += codec::decode_element(*query_at(params, row, head, dim), OPERAND) * key.at(params, dim);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(FULL_WARP, dot, distance);
  return exp2(dot * params.scale_log2);  // it cannot overflow, as the weights add up to about 1
}

extern "C" __global__ __launch_bounds__(THREADS) void refine_lse(const __grid_constant__ Params params) {
  __shared__ Key found[MOST_KEYS], keys[MOST_KEYS];
  const int row = blockIdx.x;
  float* const lses = params.lse + static_cast<i64>(row) * params.heads;
  wait_for_inputs();
  allow_next_kernel();
  bool is_wanted = false;
  for (int head = threadIdx.x; head < params.heads; head += THREADS) is_wanted |= fabsf(lses[head]) < NEAR_ZERO;
  if (!__syncthreads_or(is_wanted)) return;
  const int count = find_keys(params, row, found);
  if (count > MOST_KEYS) return;

  if (threadIdx.x < count) {  // a fixed order gives the same bits each time
    int rank = 0;
    for (int other = 0; other < count; ++other) rank += found[other].order < found[threadIdx.x].order;
    keys[rank] = found[threadIdx.x];
  }
  __syncthreads();
  for (int head = warp_index(); head < params.heads; head += THREADS / 32) {
    if (!__any_sync(FULL_WARP, fabsf(lses[head]) < NEAR_ZERO)) continue;
    double total = 0;
    for (int key = 0; key < count; ++key) total += weight_of(params, row, head, keys[key]);
    if (lane_index() == 0) lses[head] = log(total);
  }
}
