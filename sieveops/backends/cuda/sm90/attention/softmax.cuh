// The running softmax of the two heads whose scores a thread holds in an MMA accumulator.
#pragma once
#include "sm90/attention/problem.cuh"

// One head's state when a block is done: its weights were exp2(score - reference).
struct alignas(16) HeadSummary {
  float reference, total, max;
};

// A head's lse. Near 0 the reference cancels the total's exponent, so those meet first: the logarithm of the whole
// total would already be rounded at their size.
INLINE float log_sum_exp(float reference, float total) {
  int exponent;
  const float mantissa = frexpf(total, &exponent);
  return (reference + exponent + __log2f(mantissa)) * LN_2;
}

// The keys' share of a head's weight beside its sink. Taken from the logarithms, as the sink's own weight may overflow.
INLINE float share_beside_sink(float sink, float reference, float total) {
  const float lead = sink * LOG2_E - reference - __log2f(total), lesser = exp2f(-fabsf(lead));
  return __fdividef(lead > 0.0f ? lesser : 1.0f, 1.0f + lesser);
}

// Score i of a thread belongs to head `i / 2 % 2` of its two.
struct Softmax {
  // The reference follows the maximum only once that is this far ahead, so most tiles rescale nothing.
  static constexpr float SLACK = 6.0f;
  static constexpr float LOWEST = -3e38f;  // finite, so that a masked score minus it is not NaN

  float reference[2] = {LOWEST, LOWEST};
  float total[2] = {0.0f, 0.0f};
  float max[2] = {-infinity(), -infinity()};

  // Takes in a tile's scores. If it returns true, for the whole warp, earlier sums must be multiplied by `factors`.
  template <int N>
  INLINE bool raise(const float (&scores)[N], float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) max[i / 2 % 2] = fmaxf(max[i / 2 % 2], fmaxf(scores[i], scores[i + 1]));
    factors[0] = factors[1] = 1.0f;
    if (!__any_sync(FULL_WARP, max[0] - reference[0] > SLACK || max[1] - reference[1] > SLACK)) return false;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float raised = fmaxf(warp::quad_max(max[head]), reference[head]);
      factors[head] = fast_exp2(reference[head] - raised);
      total[head] *= factors[head];
      reference[head] = raised;
    }
    return true;
  }

  template <int N>
  INLINE void to_weights(float (&scores)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      scores[i] = fast_exp2(scores[i] - reference[i / 2 % 2]);
      scores[i + 1] = fast_exp2(scores[i + 1] - reference[i / 2 % 2]);
      total[i / 2 % 2] += scores[i] + scores[i + 1];
    }
  }

  // For the whole warp.
  INLINE HeadSummary summary(int head) const {
    return {reference[head], warp::quad_sum(total[head]), warp::quad_max(max[head])};
  }
};

template <int N>
INLINE void rescale_by_head(float (&sums)[N], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= factors[i / 2 % 2];
}
