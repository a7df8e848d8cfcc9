// Norm, rotation and the Hadamard transform of the vector that a team holds.
//
// A thread has only 8 channels to spread its set-up over, so all that follows from a model's shapes and types is a
// macro. Every product is rounded as it is written, so that the result does not depend on ALIGNED.
#pragma once
#include "portable/teams.cuh"

struct Steps {
  const u8* weight;
  const u8* bias;
  const u8* table;
  const void* positions;
  i64 table_stride;  // in bytes
  i64 last_position;
  int positions_are_int64;
  float eps, sine_sign, hadamard_factor;
};

// A thread's chunk of the norm's weight or bias.
template <bool EXISTS, codec::Element ELEMENT>
struct Coefficients {
  static constexpr int SIZE = codec::size_of(ELEMENT);
  const u8* row;
  const Team& team;
  Packed packed;

  INLINE void prefetch() const {
    if constexpr (EXISTS) memory::prefetch_if(row + team.column * SIZE, team.is_before(NORMED));
  }

  INLINE void load() {
    if constexpr (EXISTS && ALIGNED && NORMED % CHUNK == 0)
      packed = load_now<CHUNK * SIZE>(row + team.column * SIZE, team.is_before(NORMED));
    else if constexpr (EXISTS) packed = load_chunk(row, ELEMENT, team.column, NORMED);
  }

  INLINE float at(int i) const { return codec::decode(packed, ELEMENT).at[i]; }
};

struct Normalization {
  const Team& team;
  float eps;
  Coefficients<HAS_WEIGHT, WEIGHT_TYPE> weight;
  Coefficients<HAS_BIAS, BIAS_TYPE> bias;

  INLINE Normalization(const Steps& steps, const Team& team)
      : team(team), eps(steps.eps), weight{steps.weight, team}, bias{steps.bias, team} {}

  // Thousands of blocks that asked for the same lines would queue at one slice of L2.
  INLINE void prefetch() const {
    if (blockIdx.x < 8) weight.prefetch(), bias.prefetch();
  }

  INLINE void load() { weight.load(), bias.load(); }

  // The mean over the channels that the norm covers. `add(x, sum)` takes in one of them.
  template <class Add>
  INLINE float mean_of(const Floats& chunk, Add add) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i)
      if (team.is_before(NORMED, i)) sum = add(chunk.at[i], sum);
    return __fmul_rn(reduce_over_team(sum, [](float left, float right) { return left + right; }),
                     1.0f / max(NORMED, 1));
  }

  // The variance is that of the centred values: the mean square less the squared mean would cancel.
  INLINE void apply(Floats& chunk) const {
    Floats centred = chunk;
    if constexpr (CENTER) {
      const float mean = mean_of(chunk, [](float x, float sum) { return sum + x; });
#pragma unroll
      for (float& x : centred.at) x -= mean;
    }
    const float factor = rsqrtf(mean_of(centred, [](float x, float sum) { return fmaf(x, x, sum); }) + eps);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      const float y = __fmul_rn(centred.at[i], factor), scale = HAS_WEIGHT ? weight.at(i) : 1.0f;
      if (team.is_before(NORMED, i)) chunk.at[i] = HAS_BIAS ? fmaf(y, scale, bias.at(i)) : __fmul_rn(y, scale);
    }
  }
};

// The table's row depends on the position, which would make two round trips to memory. So the position is guessed
// while the previous kernel still runs, and checked once the table's row has been asked for.
struct Rotation {
  static constexpr int HALF = TURNED / 2, SIZE = codec::size_of(TABLE_TYPE), WARP_CHANNELS = 32 * CHUNK;
  static constexpr bool IN_CHUNKS = OFFSET % CHUNK == 0 && HALF % CHUNK == 0;
  static constexpr bool IN_ONE_WARP = OFFSET % WARP_CHANNELS + TURNED <= WARP_CHANNELS;
  static constexpr bool GUESSES = ALIGNED && IN_CHUNKS;
  static constexpr int PAIRS = INTERLEAVED ? CHUNK / 2 : CHUNK;  // that a chunk takes part in

  const Steps& steps;
  const Team& team;
  i64 guess, position;
  Packed cosine_bits, sine_bits;
  Floats cosines, sines;  // for each channel, with the sign that its partner gets

  INLINE int channel(int i) const { return team.column + i - OFFSET; }
  INLINE int pair(int i) const { return INTERLEAVED ? channel(i) >> 1 : channel(i) - is_second(i) * HALF; }
  INLINE i64 clamped(i64 row) const { return max(min(row, steps.last_position), 0ll); }

  INLINE bool turns(int i) const {
    const int at = channel(IN_CHUNKS ? 0 : i);
    return TURNED == TEAM * CHUNK || (at >= 0 && at < TURNED);
  }

  INLINE bool is_second(int i) const { return INTERLEAVED ? (i + OFFSET) % 2 : channel(IN_CHUNKS ? 0 : i) >= HALF; }

  INLINE const u8* cosine_of(i64 row, int i) const { return steps.table + row * steps.table_stride + pair(i) * SIZE; }

  INLINE void prefetch() {
    if constexpr (GUESSES) {
      const int* low_word = static_cast<const int*>(steps.positions) + (team.row << steps.positions_are_int64);
      guess = clamped(memory::load_relaxed(low_word));
      memory::prefetch_if(cosine_of(guess, 0), turns(0));
      memory::prefetch_if(cosine_of(guess, 0) + HALF * SIZE, turns(0));
    }
  }

  INLINE void load_angles(i64 row) {
    cosine_bits = load_now<PAIRS * SIZE>(cosine_of(row, 0), turns(0));
    sine_bits = load_now<PAIRS * SIZE>(cosine_of(row, 0) + HALF * SIZE, turns(0));
  }

  INLINE void load() {
    if constexpr (GUESSES) load_angles(guess);
    position = load_index(steps.positions, steps.positions_are_int64, team.row);  // last, as it is needed first
  }

  INLINE float angle(const Packed& bits, int i, int first) const {
    if constexpr (GUESSES) return codec::decode(bits, TABLE_TYPE).at[INTERLEAVED ? i / 2 : i];
    else
      return codec::decode_element(turns(i) ? load_element(cosine_of(position, i), TABLE_TYPE, first) : 0, TABLE_TYPE);
  }

  INLINE void finish_loading() {
    position = clamped(position);
    if constexpr (GUESSES)
      if (UNLIKELY(position != guess)) load_angles(position);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      cosines.at[i] = angle(cosine_bits, i, 0);
      sines.at[i] = angle(sine_bits, i, HALF) * (is_second(i) ? steps.sine_sign : -steps.sine_sign);
    }
  }

  INLINE Floats partners_of(const Floats& chunk) const {
    Floats partners = chunk;
    if constexpr (INTERLEAVED && OFFSET % 2 == 0) {
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) partners.at[i] = chunk.at[i ^ 1];
    } else if constexpr (!INTERLEAVED && IN_CHUNKS && IN_ONE_WARP) {
      const int lane = lane_index() + (is_second(0) ? -HALF : HALF) / CHUNK;
#pragma unroll
      for (float& x : partners.at) x = __shfl_sync(FULL_WARP, x, lane);
    } else {
      const float* own = publish(team, chunk) + team.column;
      constexpr int DISTANCE = INTERLEAVED ? 1 : HALF;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i)
        if (turns(i)) partners.at[i] = own[is_second(i) ? i - DISTANCE : i + DISTANCE];
    }
    return partners;
  }

  INLINE void apply(Floats& chunk) const {
    const Floats partners = partners_of(chunk);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i)
      if (turns(i)) chunk.at[i] = fmaf(partners.at[i], sines.at[i], __fmul_rn(chunk.at[i], cosines.at[i]));
  }
};

// Butterflies within a chunk, then between lanes, then between warps. Channels past the width stay zero.
INLINE void hadamard(const Team& team, float factor, Floats& chunk) {
#pragma unroll
  for (int distance = 1; distance < CHUNK && distance < WIDTH; distance *= 2) {
    const Floats given = chunk;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) chunk.at[i] = given.at[i ^ distance] + (i & distance ? -given.at[i] : given.at[i]);
  }
#pragma unroll
  for (int distance = CHUNK; distance < WIDTH; distance *= 2) {
    const float sign = team.column & distance ? -1.0f : 1.0f;
    if (distance < 32 * CHUNK) {
#pragma unroll
      for (float& x : chunk.at) x = fmaf(x, sign, __shfl_xor_sync(FULL_WARP, x, distance / CHUNK));
    } else {
      const float* others = publish(team, chunk) + (team.column ^ distance);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i)
        if (team.is_before(WIDTH)) chunk.at[i] = fmaf(chunk.at[i], sign, others[i]);
    }
  }
#pragma unroll
  for (float& x : chunk.at) x = __fmul_rn(x, factor);
}

constexpr int PASSES_AHEAD = HAS_HEADS && ALIGNED ? 2 : 1;  // whose loads a thread has in flight

// Waits for the inputs, and calls `finish(head, chunk, extra)` with each of the thread's chunks after the steps.
// Whole blocks call it. `load_extra(head)` is the kernel's own load, which flies beside the chunk's.
template <class LoadExtra, class Finish>
INLINE void for_each_transformed(const Vectors& vectors, const Steps& steps, const Team& team, LoadExtra load_extra,
                                 Finish finish) {
  const Input input{vectors, team};
  Normalization normalization(steps, team);
  Rotation rotation{steps, team};
  input.prefetch(team.first_head);
  normalization.prefetch();
  if constexpr (TURNED > 0) rotation.prefetch();
  wait_for_inputs();
  allow_next_kernel();

  Packed packed[PASSES_AHEAD];
  decltype(load_extra(0)) extras[PASSES_AHEAD];
  const auto load = [&](int stage, int head) { packed[stage] = input.load(head), extras[stage] = load_extra(head); };
#pragma unroll
  for (int stage = 0; stage < PASSES_AHEAD; ++stage) load(stage, team.first_head + stage * TEAMS);
  normalization.load();
  if constexpr (TURNED > 0) rotation.load(), rotation.finish_loading();

  const int passes = HAS_HEADS ? vectors.passes : 1;
#pragma unroll 1
  for (int pass = 0; pass < passes; pass += PASSES_AHEAD) {
#pragma unroll
    for (int stage = 0; stage < PASSES_AHEAD; ++stage) {
      if (stage > 0 && pass + stage >= passes) continue;
      const int head = team.first_head + (pass + stage) * TEAMS;
      Floats chunk = codec::decode(packed[stage], TYPE);
      const auto extra = extras[stage];
      if constexpr (HAS_HEADS) load(stage, head + PASSES_AHEAD * TEAMS);
      if constexpr (NORMED > 0) normalization.apply(chunk);
      if constexpr (TURNED > 0) rotation.apply(chunk);
      if constexpr (HADAMARD) hadamard(team, steps.hadamard_factor, chunk);
      finish(head, chunk, extra);
    }
  }
}
