// Norm, rotation and the Hadamard transform of the vectors that a team holds.
//
// With ALIGNED the norm and the rotation cover whole chunks, and all that the rotation or the Hadamard transform
// exchanges lies in one warp. Otherwise those two go through shared memory. Every product is rounded as it is written,
// so both ways give the same bits.
#pragma once
#include "portable/teams.cuh"

struct Norm {
  const u8* weight;  // or null, as the bias may be
  const u8* bias;
  codec::Element weight_type, bias_type;
  int count;  // of channels; 0 for no norm
  int center;
  float reciprocal_count, eps;
};

struct Rotary {
  const u8* table;
  const void* positions;
  i64 table_stride;  // in bytes
  i64 last_position;
  codec::Element type;
  int positions_are_int64;
  int offset, count;  // of channels; 0 for no rotation
  int interleaved;
  float sine_sign;
};

struct Steps {
  Norm norm;
  Rotary rotary;
  float hadamard_factor;  // 0 for no Hadamard transform
};

// Shows each thread's chunk to its team, and returns the start of the vector. All the block's threads call it.
INLINE const float* publish(const Team& team, const Floats& chunk) {
  __shared__ Floats staged[ALIGNED ? 1 : LARGEST_TEAM];
  __syncthreads();
  staged[threadIdx.x] = chunk;
  __syncthreads();
  return reinterpret_cast<const float*>(staged) + threadIdx.x * CHUNK - team.column;
}

struct Normalization {
  const Norm& norm;
  const Team& team;
  Packed weight, bias;

  INLINE bool covers(int i) const { return team.column + (ALIGNED ? 0 : i) < norm.count; }

  INLINE const u8* address(const u8* row, codec::Element type) const {
    return row + team.column * codec::size_of(codec::as_float(type));
  }

  INLINE Packed load(const u8* row, codec::Element type) const {
    if constexpr (ALIGNED) return load_aligned(address(row, type), type, row && covers(0));
    return row ? load_chunk(row, codec::as_float(type), team.column, norm.count) : Packed{};
  }

  INLINE void prefetch() const {
    memory::prefetch_if(address(norm.weight, norm.weight_type), norm.weight && covers(0));
    memory::prefetch_if(address(norm.bias, norm.bias_type), norm.bias && covers(0));
  }

  INLINE void load() { weight = load(norm.weight, norm.weight_type), bias = load(norm.bias, norm.bias_type); }

  // Each vector's mean of `term`, over the channels that the norm covers.
  template <class Term>
  INLINE void average(const Chunks& chunks, float (&means)[AT_ONCE], Term term) const {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
      means[index] = 0.0f;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i)
        if (covers(i)) means[index] = term(chunks[index].at[i], means[index]);
    }
    team.reduce(means, [](float left, float right) { return left + right; });
#pragma unroll
    for (float& mean : means) mean = __fmul_rn(mean, norm.reciprocal_count);
  }

  template <class Change>
  INLINE void change(Chunks& chunks, Change changed) const {
#pragma unroll
    for (int index = 0; index < AT_ONCE; ++index) {
#pragma unroll
      for (int i = 0; i < CHUNK; ++i)
        if (covers(i)) chunks[index].at[i] = changed(chunks[index].at[i], index, i);
    }
  }

  // The variance is that of the centred values: the mean square less the squared mean would cancel.
  INLINE void apply(Chunks& chunks) const {
    float each[AT_ONCE];
    if (norm.center) {
      average(chunks, each, [](float x, float sum) { return sum + x; });
      change(chunks, [&](float x, int index, int) { return x - each[index]; });
    }
    average(chunks, each, [](float x, float sum) { return fmaf(x, x, sum); });
#pragma unroll
    for (float& factor : each) factor = rsqrtf(factor + norm.eps);
    change(chunks, [&](float x, int index, int) { return __fmul_rn(x, each[index]); });
    if (norm.weight) {
      const Floats factors = codec::decode(weight, codec::as_float(norm.weight_type));
      change(chunks, [&](float x, int, int i) { return __fmul_rn(x, factors.at[i]); });
    }
    if (norm.bias) {
      const Floats terms = codec::decode(bias, codec::as_float(norm.bias_type));
      change(chunks, [&](float x, int, int i) { return x + terms.at[i]; });
    }
  }
};

// The table's row depends on the position, which would make two round trips to memory. So the position is guessed
// while the previous kernel still runs, and checked when the table's row has arrived.
struct Rotation {
  const Rotary& rotary;
  const Team& team;
  i64 guess, position;
  Packed cosines, sines;

  INLINE codec::Element type() const { return codec::as_float(rotary.type); }
  INLINE int half() const { return rotary.count / 2; }
  INLINE int channel(int i) const { return team.column + i - rotary.offset; }
  INLINE bool turns(int i) const { return static_cast<u32>(channel(i)) < rotary.count; }
  INLINE bool is_second(int i) const { return rotary.interleaved ? channel(i) & 1 : channel(i) >= half(); }
  INLINE int pair(int i) const { return rotary.interleaved ? channel(i) >> 1 : channel(i) - is_second(i) * half(); }
  INLINE i64 clamped(i64 row) const { return max(min(row, rotary.last_position), 0ll); }

  // The chunk of the table that holds this thread's cosines, or its sines.
  INLINE const u8* address(i64 row, bool of_sines) const {
    return rotary.table + row * rotary.table_stride + (of_sines * half() + (pair(0) & -CHUNK)) * codec::size_of(type());
  }

  INLINE void prefetch() {
    const int* low_word = static_cast<const int*>(rotary.positions) + (team.row << rotary.positions_are_int64);
    guess = clamped(memory::load_relaxed_if(low_word, turns(0)));
    memory::prefetch_if(address(guess, false), turns(0));
    memory::prefetch_if(address(guess, true), turns(0));
  }

  INLINE void load_angles(i64 row) {
    cosines = load_aligned(address(row, false), type(), turns(0));
    sines = load_aligned(address(row, true), type(), turns(0));
  }

  INLINE void load(bool has_guess) {
    position = load_index(rotary.positions, rotary.positions_are_int64, team.row);
    if (has_guess) load_angles(guess);
    else if (ALIGNED) load_angles(guess = clamped(position));
  }

  static INLINE float turned(float own, float other, float cosine, float signed_sine) {
    return fmaf(other, signed_sine, __fmul_rn(own, cosine));
  }

  INLINE void apply(Chunks& chunks) {
    position = clamped(position);
    if constexpr (!ALIGNED) return apply_anywhere(chunks[0]);
    if (UNLIKELY(position != guess)) load_angles(position);
    const Floats cos = codec::decode(cosines, type()), sin = codec::decode(sines, type());
    if (rotary.interleaved) apply_to_neighbours(chunks, cos, sin);
    else apply_to_halves(chunks, cos, sin);
  }

  INLINE void apply_to_neighbours(Chunks& chunks, const Floats& cos, const Floats& sin) const {
    if (!turns(0)) return;
    const bool is_upper = pair(0) % CHUNK;
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) {
      const float cosine = is_upper ? cos.at[i + CHUNK / 2] : cos.at[i];
      const float sine = (is_upper ? sin.at[i + CHUNK / 2] : sin.at[i]) * rotary.sine_sign;
#pragma unroll
      for (Floats& chunk : chunks) {
        const float first = chunk.at[2 * i], second = chunk.at[2 * i + 1];
        chunk.at[2 * i] = turned(first, second, cosine, -sine);
        chunk.at[2 * i + 1] = turned(second, first, cosine, sine);
      }
    }
  }

  INLINE void apply_to_halves(Chunks& chunks, const Floats& cos, const Floats& sin) const {
    const int lane = lane_index() + (is_second(0) ? -half() : half()) / CHUNK;
    const float sign = is_second(0) ? rotary.sine_sign : -rotary.sine_sign;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
#pragma unroll
      for (Floats& chunk : chunks) {
        const float other = __shfl_sync(FULL_WARP, chunk.at[i], lane);
        if (turns(0)) chunk.at[i] = turned(chunk.at[i], other, cos.at[i], sin.at[i] * sign);
      }
    }
  }

  INLINE void apply_anywhere(Floats& chunk) const {
    const float* vector = publish(team, chunk);
    const u8* row = rotary.table + position * rotary.table_stride;
    const int distance = rotary.interleaved ? 1 : half();
    const auto angle = [&](int index) { return codec::decode_element(load_element(row, type(), index), type()); };
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (!turns(i)) continue;
      const float other = vector[team.column + i + (is_second(i) ? -distance : distance)];
      const float sign = is_second(i) ? rotary.sine_sign : -rotary.sine_sign;
      chunk.at[i] = turned(chunk.at[i], other, angle(pair(i)), angle(half() + pair(i)) * sign);
    }
  }
};

// Butterflies within a chunk, then between lanes, then between warps. Channels past the width stay zero.
INLINE void hadamard(const Team& team, int width, float factor, Chunks& chunks) {
#pragma unroll
  for (int distance = 1; distance < CHUNK; distance *= 2) {
    if (!ALIGNED && distance >= width) break;
#pragma unroll
    for (Floats& chunk : chunks) {
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (i & distance) continue;
        const float low = chunk.at[i], high = chunk.at[i + distance];
        chunk.at[i] = low + high, chunk.at[i + distance] = low - high;
      }
    }
  }
#pragma unroll 1
  for (int distance = CHUNK; distance < width; distance *= 2) {
    const float sign = team.column & distance ? -1.0f : 1.0f;
    if (ALIGNED || distance < 32 * CHUNK) {
#pragma unroll
      for (Floats& chunk : chunks) {
#pragma unroll
        for (float& x : chunk.at) x = fmaf(x, sign, __shfl_xor_sync(FULL_WARP, x, distance / CHUNK));
      }
    } else {
      const float* others = publish(team, chunks[0]) + (team.column ^ distance);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i)
        if (team.column < width) chunks[0].at[i] = fmaf(chunks[0].at[i], sign, others[i]);
    }
  }
#pragma unroll
  for (Floats& chunk : chunks) {
#pragma unroll
    for (float& x : chunk.at) x = __fmul_rn(x, factor);
  }
}

// Only a decode step, which latency bounds, gains by asking for its inputs before the previous kernel has ended.
constexpr bool PREFETCHES = ALIGNED && AT_ONCE == 1;

// Waits for the inputs, and gives a thread its chunks after the steps. `load_more` may start the kernel's own loads.
template <bool MAY_NORMALIZE, class LoadMore>
INLINE void load_transformed(const Vectors& vectors, const Steps& steps, const Team& team, Chunks& chunks,
                             LoadMore load_more) {
  static_assert(ALIGNED || AT_ONCE == 1);
  Input input{vectors, team};
  Normalization normalization{steps.norm, team};
  Rotation rotation{steps.rotary, team};
  const bool normalizes = MAY_NORMALIZE && steps.norm.count, rotates = steps.rotary.count;
  if constexpr (PREFETCHES) {
    input.prefetch();
    if (normalizes) normalization.prefetch();
    if (rotates) rotation.prefetch();
  }
  wait_for_inputs();
  allow_next_kernel();

  input.load();
  load_more();
  if (normalizes) normalization.load();
  if (rotates) rotation.load(PREFETCHES);
  input.decode(chunks);
  if (normalizes) normalization.apply(chunks);
  if (rotates) rotation.apply(chunks);
  if (steps.hadamard_factor) hadamard(team, vectors.width, steps.hadamard_factor, chunks);
}
