// A part of a row so short that a block holds all of it. It passes through shared memory, so that loads are coalesced
// and yet each thread ends with adjacent scores.
#pragma once
#include "topk/histogram.cuh"
#include "topk/scores.cuh"

constexpr u32 MAX_COPIED = LAYER * CHUNKS;

// A held source. Indices count from the part's first aligned score. A gap of 4 after each run keeps the runs of
// neighbouring lanes in different banks.
struct PartCopy {
  static constexpr int STEPS = MAX_COPIED / (4 * THREADS);
  float* cells;
  const Score* source;
  u32 lead, size, run, per_run, first_position;

  INLINE PartCopy(float* cells, const Window& part) : cells(cells) {
    const u32 origin = part.begin / CHUNK * CHUNK;
    source = part.base + origin, first_position = part.position_of_base + origin;
    lead = part.begin - origin, size = part.end - origin;
    run = ceil_div(size, LAYER) * CHUNK;
    per_run = run == 24 ? 0xaaaaaab : 0x80000000u >> (30 - __clz(run));
  }

  INLINE float* cell(u32 index) const { return cells + 4 * __umulhi(index, per_run) + index; }
  INLINE float score(u32 index) const { return *cell(index); }
  INLINE int position(u32 index) const { return first_position + index; }

  // `finish()` and a block barrier must follow. The part has at least 16 scores.
  INLINE void start() const {
    const u32 own = 4 * threadIdx.x, whole = size / 4 * 4;
    const int left = whole - own;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int offset = 4 * THREADS * step;
      copy_four(cell(own + offset), source + own + offset, offset < left && (step > 0 || own >= lead));
    }
    if (UNLIKELY(lead || whole < size) && threadIdx.x < CHUNK + 4) {
      const bool is_head = threadIdx.x < CHUNK;
      const u32 index = is_head ? threadIdx.x : whole + threadIdx.x - CHUNK;
      if (is_head ? index / 4 * 4 < lead : whole < size) {
        *cell(index) = index >= lead && index < size ? widen(source[index]) : not_a_number();
      }
    }
#pragma unroll 1
    for (u32 index = ceil_div(size, 4u) * 4 + own; index < run * THREADS; index += 4 * THREADS) {
      *reinterpret_cast<float4*>(cell(index)) = {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
    }
  }

  INLINE static void finish() { copy::commit_and_wait(); }

  // What it reads past a short run is not used.
  INLINE void load(Run& scores) const {
    const float4* const own = reinterpret_cast<const float4*>(cells + threadIdx.x * (run + 4));
#pragma unroll
    for (int i = 0; i < CHUNKS * CHUNK; i += 4) {
      if (i == 2 * CHUNK && run <= i) break;
      const float4 four = own[i / 4];
      scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
    }
  }

 private:
  INLINE static void copy_four(float* to, const Score* from, bool is_wanted) {
    if (sizeof(Score) == 4) {
      copy::async_if(shared_address(to), from, is_wanted);
    } else {
      FourScores four = {};
      if (is_wanted) four = *reinterpret_cast<const FourScores*>(from);
      const float4 wide = {unpack(&four.x, 0), unpack(&four.x, 1), unpack(&four.x, 2), unpack(&four.x, 3)};
      if (is_wanted) *reinterpret_cast<float4*>(to) = wide;
    }
  }
};
