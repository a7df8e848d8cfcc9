// Joins the pieces of each row that was cut, in their order. A warp takes one head of the row whose first cut is at
// its block's boundary; most blocks find none. Latency bounds it.
#include "sm90/attention/softmax.cuh"

constexpr int THREADS = 256;
using codec::CHUNK, codec::Floats;

constexpr int LANE_CHUNKS = VALUE_DIM / CHUNK / 32;
constexpr int PIECES_AT_ONCE = 4;

INLINE bool cuts(const Boundary& boundary, int row) { return boundary.row == row && boundary.is_inside_row(); }

// The cuts in a row are at adjacent boundaries.
INLINE int count_pieces(const Params& params, int first_cut, int row) {
  for (int pieces = 1;; pieces += 32) {
    const int worker = min(first_cut + pieces - 1 + lane_index(), params.workers);
    const u32 others = __ballot_sync(FULL_WARP, !cuts(scratch_of(params).boundaries[worker], row));
    if (others) return pieces + __ffs(others) - 1;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 4) void attention_join(const __grid_constant__ Params params) {
  const Scratch scratch = scratch_of(params);
  const int lane = lane_index(), first_cut = blockIdx.y;
  const int head = blockIdx.x * (THREADS / 32) + warp_index();
  wait_for_inputs();
  allow_next_kernel();
  const Boundary boundary = scratch.boundaries[first_cut];
  const int row = boundary.row;
  if (head >= params.heads || !boundary.is_inside_row() || cuts(scratch.boundaries[first_cut - 1], row)) return;

  const int pieces = count_pieces(params, first_cut, row);
  const auto cell = [&](int piece) { return Scratch::slot(first_cut - 1 + piece, piece > 0) * params.heads + head; };
  float peak = Softmax::LOWEST, largest = -infinity();
  for (int piece = lane; piece < pieces; piece += 32)
    peak = fmaxf(peak, scratch.lses[cell(piece)]), largest = fmaxf(largest, scratch.maxima[cell(piece)]);
  peak = warp::max(peak), largest = warp::max(largest);

  float total = 0.0f;
  Floats sums[LANE_CHUNKS] = {};
#pragma unroll 1
  for (int first = 0; first < pieces; first += PIECES_AT_ONCE) {
    uint4 chunks[PIECES_AT_ONCE][LANE_CHUNKS];
    float lses[PIECES_AT_ONCE];
#pragma unroll
    for (int i = 0; i < PIECES_AT_ONCE; ++i) {
      const i64 at = cell(min(first + i, pieces - 1));  // no branch between the loads
      lses[i] = scratch.lses[at];
#pragma unroll
      for (int j = 0; j < LANE_CHUNKS; ++j)
        chunks[i][j] = reinterpret_cast<const uint4*>(scratch.outs + at * VALUE_DIM)[j * 32 + lane];
    }
#pragma unroll
    for (int i = 0; i < PIECES_AT_ONCE; ++i) {
      const bool exists = first + i < pieces;
      const float weight = exists ? expf(lses[i] - peak) : 0.0f;
      total += weight;
#pragma unroll
      for (int j = 0; j < LANE_CHUNKS; ++j) {
        const uint4 chunk = exists ? chunks[i][j] : uint4{};
        const Floats values = codec::decode({chunk.x, chunk.y, chunk.z, chunk.w}, OPERAND);
#pragma unroll
        for (int k = 0; k < CHUNK; ++k) sums[j].at[k] = fmaf(weight, values.at[k], sums[j].at[k]);
      }
    }
  }

  const float share = params.sink ? share_beside_sink(params.sink[head], peak * LOG2_E, total) : 1.0f;
  const float factor = total == 0.0f ? 0.0f : share / total;
#pragma unroll
  for (int j = 0; j < LANE_CHUNKS; ++j) {
    const auto pair = [&](int k) { return codec::pack<OPERAND>(sums[j].at[k] * factor, sums[j].at[k + 1] * factor); };
    reinterpret_cast<uint4*>(params.out.at(row, head))[j * 32 + lane] = {pair(0), pair(2), pair(4), pair(6)};
  }
  const i64 own = static_cast<i64>(row) * params.heads + head;
  if (lane == 0 && params.lse) params.lse[own] = peak + logf(total);
  if (lane == 0 && params.max) params.max[own] = largest;
}
