// Values in registers, and the float types narrower than fp32.
#pragma once
#include "machine.h"

template <class T>
T as(u64 bits) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(bits));
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(bits);
  else if constexpr (std::is_same_v<T, bool>) return bits & 1;
  else return T(bits);
}

// The GPU's fp32 arithmetic gives one NaN, whatever went in.
template <class T>
u64 bits_of(T value) {
  if constexpr (std::is_same_v<T, float>) return value != value ? 0x7fffffff : std::bit_cast<u32>(value);
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<u64>(value);
  else return u64(value);
}

inline u64 low_bits(u64 value, u32 count) { return count < 64 ? value & ((1ull << count) - 1) : value; }
inline u64 extended(u64 value, u32 bits, bool is_signed) {
  return is_signed ? i64(value << (64 - bits)) >> (64 - bits) : low_bits(value, bits);
}

inline double power_of_two(int exponent) { return std::bit_cast<double>(u64(exponent + 1023) << 52); }

struct SmallFloat {
  int bits, mantissa, bias;
  u32 largest;  // finite code
  bool has_infinity;
  std::vector<float> values;

  SmallFloat(int bits, int mantissa, u32 largest, bool has_infinity)
      : bits(bits),
        mantissa(mantissa),
        bias((1 << (bits - mantissa - 2)) - 1),
        largest(largest),
        has_infinity(has_infinity) {
    for (u32 code = 0; code < 1u << bits; ++code) {
      const u32 size = low_bits(code, bits - 1), exponent = size >> mantissa;
      const u32 digits = low_bits(size, mantissa) | (exponent > 0) << mantissa;
      float value = digits * power_of_two(int(std::max(exponent, 1u)) - bias - mantissa);
      if (size > largest) value = has_infinity && size == largest + 1 ? INFINITY : NAN;
      values.push_back(code == size ? value : -value);
    }
  }

  float decode(u64 word, int part = 0) const { return values[low_bits(word >> part * bits, bits)]; }

  u32 encode(double value, bool saturates = false) const {
    if (value != value) return low_bits(~0u, bits - 1);
    const double size = std::min(std::abs(value), 0x1p200);
    const int exponent = std::max(int(std::bit_cast<u64>(size) >> 52) - 1023, 1 - bias);
    const u32 code =
        ((exponent + bias - 1) << mantissa) + u32(std::nearbyint(size * power_of_two(mantissa - exponent)));
    return std::min(code, largest + !saturates) | u32(std::signbit(value)) << (bits - 1);
  }
};

// By a type's name, alone or as a pair; null for any other type.
inline const SmallFloat* small_float(const Name& type) {
  static const std::map<Name, SmallFloat> known = {{"f16", {16, 10, 0x7bff, true}},
                                                   {"bf16", {16, 7, 0x7f7f, true}},
                                                   {"e4m3", {8, 3, 0x7e, false}},
                                                   {"e5m2", {8, 2, 0x7b, true}}};
  const auto found = known.find(type.substr(0, type.find('x')));
  return found == known.end() ? nullptr : &found->second;
}

// A NaN loses unless `keeps_nan`, and -0 is below +0.
template <class T>
T extreme(T a, T b, bool is_max, bool keeps_nan) {
  if (a != a || b != b) return keeps_nan ? NAN : a != a ? b : a;
  return (a == b ? std::signbit(b) : a > b) == is_max ? a : b;
}
