// key_gradients: multiplies a union's factors by its group's heads, and adds the result to the keys' gradients.
//
// A block keeps a slice of the heads' channels in shared memory, for one group after another. Its two warpgroups
// take the tiles in turn: while one multiplies, the other sends its sums and loads its next factors into registers.
// So a key gets one atomic addition for a whole group, and those bound the kernel.
//
// The grid is slices by shares by parts. With one share, a block is alone in adding to its keys' channels, and does so
// group by group: in a fixed order.
//
//   barrier             who arrives                                     who waits
//   the block's         every thread, before and after the heads load   every thread
#include "include/copy.cuh"
#include "include/registers.cuh"
#include "sm90/backward/keys/heads.cuh"
#include "sm90/backward/keys/scheduler.cuh"

using Sums = float[SLICE_DIM / 2];

struct Shared {
  u8 lines[STEPS * STEP_BYTES];
  Cut cuts[2];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// What a warp needs to know once it has multiplied the span at `first_slot`. Lane i gets piece i's places in its next
// span, and lane 16 + i the key of this one's slot i, or -1 if that is not this block's.
INLINE u32 look_up_span(const Params& params, const Slots& slots, int first_slot) {
  const u32 lane = registers::fresh_lane_index(), first_of_group = slots.group * params.slots;
  const Piece piece(params, slots.group, lane % GROUP_PIECES);
  const int slot = first_slot + lane % SPAN, next = first_slot + 2 * TILE;
  const u32* const places =
      params.scratch.places + (((first_of_group + next) / SPAN << params.row_shift) + piece.row_in_group);
  const u32* const key = reinterpret_cast<const u32*>(params.scratch.union_keys) + (first_of_group + slot);
  const bool is_key = lane >= GROUP_PIECES;
  const bool exists =
      is_key ? slot >= slots.begin && slot < slots.end : next < slots.end && piece.first_head < params.heads;
  u32 word = is_key ? -1 : 0;
  if (exists) word = *(is_key ? key : places);
  return word;
}

// A warp's span of a tile. A quad has slot `lane / 4`, and the one 8 further on.
struct Factors {
  uint4 of[GROUP_PIECES][2];

  INLINE void load(const Params& params, int group, u32 lanes_places) {
    const u32 lane = registers::fresh_lane_index(), own = 1u << lane / 4;
    u32 first = group * GROUP_PIECES * params.columns * 4 + lane % 4;
#pragma unroll
    for (int piece = 0; piece < GROUP_PIECES; ++piece, first += params.columns * 4) {
      const u32 places = __shfl_sync(FULL_WARP, lanes_places, piece);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 bit = own << 8 * half, column = (places >> SPAN) + __popc(places & bit - 1);
        of[piece][half] = memory::load_if(params.scratch.factors + (first + column * 4), places & bit);
      }
    }
  }

  // Plain moves would be left until between the wgmmas, which ptxas then serialises. It cannot see that `zero` is 0.
  INLINE void arrange(u32 (&fragments)[STEPS][4], u32 zero) const {
#pragma unroll
    for (int piece = 0; piece < GROUP_PIECES; ++piece) {
      const uint4 upper = of[piece][0], lower = of[piece][1];
      const u32 words[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) registers::pin(fragments[2 * piece + i / 4][i % 4] = words[i] ^ zero);
    }
  }
};

INLINE void issue_sums(Sums& sums, const u32 (&fragments)[STEPS][4], u32 lines) {
  const u64 heads = wgmma::descriptor(lines, ATOM_BYTES, SLICE_ATOMS * ATOM_BYTES, wgmma::Swizzle::bytes128);
  wgmma::fence();
  wgmma::m64k16_transposed_b<OPERAND, false>(sums, fragments[0], heads);
#pragma unroll
  for (int step = 1; step < STEPS; ++step)
    wgmma::m64k16_transposed_b<OPERAND, true>(sums, fragments[step], heads + step * (STEP_BYTES / 16));
  wgmma::commit();
}

// Sends the sums of 8 slots. A quad has 64 adjacent bytes of a key; two quads trade so as to send 128 at a time.
template <bool ALL_EXIST>
INLINE void send_eight(float* first, float* second, bool has_first, bool has_second, const float* sums, bool is_odd) {
#pragma unroll
  for (int channel = 0; channel < SLICE_DIM; channel += 32) {
    float early[4], late[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const own = sums + channel / 2 + i / 2 * 4 + i % 2;
      const float traded = __shfl_xor_sync(FULL_WARP, is_odd ? own[0] : own[8], 4);
      early[i] = is_odd ? traded : own[0], late[i] = is_odd ? own[8] : traded;
    }
    memory::add_if(first + channel, {early[0], early[1], early[2], early[3]}, ALL_EXIST || has_first);
    memory::add_if(second + channel, {late[0], late[1], late[2], late[3]}, ALL_EXIST || has_second);
  }
}

template <int HALF>
INLINE void send_sums(const Params& params, const Sums& sums, int known) {
  const u32 lane = registers::fresh_lane_index();
  const bool is_odd = lane / 4 % 2;
  const int holder = GROUP_PIECES + HALF * 8 + lane / 4 - is_odd;
  const int first_key = __shfl_sync(FULL_WARP, known, holder), second_key = __shfl_sync(FULL_WARP, known, holder + 1);
  float* const slice = params.grad_kv + blockIdx.x * SLICE_DIM + lane % 8 * 4;
  float* const first = slice + static_cast<i64>(first_key) * KEY_DIM;
  float* const second = slice + static_cast<i64>(second_key) * KEY_DIM;
  // ptxas branches round each addition that has a condition.
  if (__all_sync(FULL_WARP, (first_key | second_key) >= 0))
    send_eight<true>(first, second, true, true, sums + HALF * 2, is_odd);
  else send_eight<false>(first, second, first_key >= 0, second_key >= 0, sums + HALF * 2, is_odd);
}

INLINE void add_group(const Params& params, const Slots& slots, u8* lines) {
  const int warpgroup = warp::uniform(threadIdx.x / WARPGROUP), in_tile = warp::uniform(threadIdx.x / 32 % 4 * SPAN);
  int tile = slots.origin() + warpgroup * TILE;  // its first slot
  const u32 first_places = look_up_span(params, slots, tile - 2 * TILE + in_tile);
  u32 known = look_up_span(params, slots, tile + in_tile);
  __syncthreads();
  load_heads(params, slots.group, blockIdx.x * SLICE_DIM, lines);
  copy::fence_async_proxy();
  Factors factors;
  factors.load(params, slots.group, first_places);
  __syncthreads();
#pragma unroll 1
  for (; tile < slots.end; tile += 2 * TILE) {
    u32 fragments[STEPS][4];
    factors.arrange(fragments, params.rows >> 31);
    Sums sums;
    issue_sums(sums, fragments, shared_address(lines));
    wgmma::wait<0>();
    registers::fence(sums);
    // A turn early: were it before the product, ptxas would move it behind, and the factors would wait for it.
    const u32 next = look_up_span(params, slots, tile + 2 * TILE + in_tile);
    send_sums<0>(params, sums, known);
    factors.load(params, slots.group, known);  // into the registers that this has freed
    send_sums<1>(params, sums, known);
    known = next;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void key_gradients(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  wait_for_inputs();
  allow_next_kernel();
  for_each_group(params, shared.cuts, [&](const Slots& slots) { add_group(params, slots, shared.lines); });
}
