// Instructions that make a register from others in the same lane.
#pragma once
#include "numbers.h"

// Works out every lane, which vectorises, so `formula` must take any values.
template <class... Sources, class Formula>
Run lanewise(Formula formula) {
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    if (operands.size() != sizeof...(Sources) + 1) fault("the simulator lacks this form of the instruction");
    u64 results[32];
    [&]<size_t... I>(std::index_sequence<I...>) {
      const u64* sources[] = {warp.values(operands[I + 1])...};
      for (int lane = 0; lane < 32; ++lane) results[lane] = bits_of(formula(as<Sources>(sources[I][lane])...));
    }(std::index_sequence_for<Sources...>());
    u64* destination = warp.values(operands[0]);
    if (lanes == ALL_LANES) memcpy(destination, results, sizeof results);
    else FOR_LANES(lane, lanes) destination[lane] = results[lane];
    return 0u;
  };
}

// A bit for each outcome that the comparison accepts: less, equal, greater, unordered.
inline u32 accepted_outcomes(const Opcode& op) {
  static const std::map<Name, u32> outcomes = {
      {"lt", 1}, {"lo", 1},  {"eq", 2},  {"le", 3},  {"ls", 3},   {"gt", 4},   {"hi", 4},   {"ne", 5},   {"ge", 6},
      {"hs", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  return outcomes.at(op.parts[1]);
}

template <class T>
bool compare(T a, T b, u32 accepted) {
  return accepted & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8);
}

template <class T>
Run integer_instruction(const Opcode& op) {
  static constexpr u32 BITS = 8 * sizeof(T);
  using Bits = std::make_unsigned_t<T>;
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  if (op.has("cc") || op.has("sat") || op.has("relu")) return {};
  if (op.is("mul") || op.is("mad")) {
    const u32 shift = op.has("hi") ? BITS : 0;
    if (op.is("mul")) return lanewise<T, T>([=](T a, T b) { return u64(Wide(a) * b >> shift); });
    return lanewise<T, T, u64>([=](T a, T b, u64 c) { return u64(Wide(a) * b >> shift) + c; });
  }
  if (op.is("setp"))
    return lanewise<T, T>([accepted = accepted_outcomes(op)](T a, T b) { return compare(a, b, accepted); });
  if (op.is("div")) return lanewise<T, T>([](T a, T b) { return T(b ? Wide(a) / b : -1); });
  if (op.is("rem")) return lanewise<T, T>([](T a, T b) { return T(b ? Wide(a) % b : -1); });
  if (op.is("min")) return lanewise<T, T>([](T a, T b) { return std::min(a, b); });
  if (op.is("max")) return lanewise<T, T>([](T a, T b) { return std::max(a, b); });
  if (op.is("abs")) return lanewise<T>([](T a) { return a > 0 ? u64(a) : -u64(a); });
  if (op.is("shr")) return lanewise<T, u32>([](T a, u32 by) { return T(Wide(a) >> std::min(by, BITS)); });
  if (op.is("popc")) return lanewise<Bits>([](Bits a) { return std::popcount(a); });
  if (op.is("clz")) return lanewise<Bits>([](Bits a) { return std::countl_zero(a); });
  if (op.is("brev")) {
    return lanewise<Bits>([](Bits a) {
      u64 reversed = 0;
      for (u32 bit = 0; bit < BITS; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  }
  if (op.is("bfind")) {
    return lanewise<T>([from_top = op.has("shiftamt")](T a) {
      const u32 zeros = std::countl_zero(Bits(a < 0 ? ~a : a));
      return zeros == BITS ? ~0u : from_top ? zeros : BITS - 1 - zeros;
    });
  }
  if (op.is("bfe")) {
    return lanewise<T, u8, u8>([](T a, u32 from, u32 count) {
      return count ? extended(u64(Wide(a) >> std::min(from, BITS)), std::min(count, BITS), std::is_signed_v<T>) : 0;
    });
  }
  return {};
}

inline u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int at = 0; at < 4; ++at, selectors >>= 4) {
    const u8 byte = (u64(b) << 32 | a) >> 8 * (selectors & 7);
    result |= u32(selectors & 8 ? u8(int8_t(byte) >> 7) : byte) << 8 * at;
  }
  return result;
}

// What is the same at every width, since a register is read at the width of its type.
inline Run bit_instruction(const Opcode& op) {
  if (op.is("add")) return lanewise<u64, u64>(std::plus());
  if (op.is("sub")) return lanewise<u64, u64>(std::minus());
  if (op.is("neg")) return lanewise<u64>(std::negate());
  if (op.is("and")) return lanewise<u64, u64>(std::bit_and());
  if (op.is("or")) return lanewise<u64, u64>(std::bit_or());
  if (op.is("xor")) return lanewise<u64, u64>(std::bit_xor());
  if (op.is("not")) return lanewise<u64>(std::bit_not());
  if (op.is("shl")) return lanewise<u64, u32>([](u64 a, u32 by) { return by < 64 ? a << by : 0; });
  if (op.is("prmt") && op.parts.size() == 2)
    return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 c) { return permute(a, b, c); });
  if (op.is("lop3")) {
    return lanewise<u32, u32, u32, u8>([](u32 a, u32 b, u32 c, u8 table) {
      u32 result = 0;
      for (int row = 0; row < 8; ++row)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      return result;
    });
  }
  if (op.is("bfi")) {
    return lanewise<u64, u64, u8, u8>([](u64 field, u64 into, u32 from, u32 count) {
      return from < 64 ? into ^ ((into ^ field << from) & low_bits(~0ull, count) << from) : into;
    });
  }
  if (op.is("shf")) {
    return lanewise<u32, u32, u32>([is_left = op.has("l"), wraps = op.has("wrap")](u32 low, u64 high, u32 by) {
      by = wraps ? by & 31 : std::min(by, 32u);
      return (high << 32 | low) >> (is_left ? 32 - by : by);
    });
  }
  return {};
}

template <class T>
Run float_instruction(const Opcode& op) {
  const auto flushed = [flushes = op.has("ftz")](T a) {
    return flushes && std::abs(a) < std::numeric_limits<T>::min() ? std::copysign(T(0), a) : a;
  };
  const auto of = [&]<class... Sources>(auto formula) {
    if (!op.has("ftz") && !op.has("sat")) return lanewise<Sources...>(formula);
    return lanewise<Sources...>([=, clamps = op.has("sat")](Sources... values) {
      const T result = flushed(formula(flushed(values)...));
      return !clamps ? result : result > 0 ? std::min(result, T(1)) : 0;
    });
  };
  const auto unary = [&](T (*formula)(T)) { return of.template operator()<T>(formula); };
  const auto binary = [&](auto formula) { return of.template operator()<T, T>(formula); };
  if (op.is("add")) return binary(std::plus<T>());
  if (op.is("sub")) return binary(std::minus<T>());
  if (op.is("mul")) return binary(std::multiplies<T>());
  if (op.is("div")) return binary(std::divides<T>());
  if (op.is("fma") || op.is("mad"))
    return of.template operator()<T, T, T>([](T a, T b, T c) { return std::fma(a, b, c); });
  if (op.is("min") || op.is("max")) {
    return binary(
        [is_max = op.is("max"), keeps_nan = op.has("NaN")](T a, T b) { return extreme(a, b, is_max, keeps_nan); });
  }
  if (op.is("setp")) {
    return lanewise<T, T>(
        [=, accepted = accepted_outcomes(op)](T a, T b) { return compare(flushed(a), flushed(b), accepted); });
  }
  if (op.is("copysign")) return binary([](T sign, T size) { return std::copysign(size, sign); });
  if (op.is("neg")) return unary([](T a) { return -a; });
  if (op.is("abs")) return unary([](T a) { return std::abs(a); });
  if (op.is("rcp")) return unary([](T a) { return 1 / a; });
  if (op.is("sqrt")) return unary([](T a) { return std::sqrt(a); });
  if (op.is("rsqrt")) return unary([](T a) { return 1 / std::sqrt(a); });
  if (op.is("ex2")) return unary([](T a) { return std::exp2(a); });
  if (op.is("lg2")) return unary([](T a) { return std::log2(a); });
  return {};
}

// On both halves of a register: fp16, bf16, or integers that come in pairs.
inline Run paired_instruction(const Opcode& op) {
  const SmallFloat* type = small_float(op.type());
  const auto of = [&]<class... Sources>(auto formula) {
    return lanewise<Sources...>([=, is_signed = op.type()[0] == 's', relu = op.has("relu")](Sources... words) {
      u32 result = 0;
      for (int half : {0, 1}) {
        double value =
            formula((type ? type->decode(words, half) : double(i64(extended(words >> 16 * half, 16, is_signed))))...);
        if (relu && value <= 0) value = 0;
        result |= u32(type ? type->encode(value) : u16(i32(value))) << 16 * half;
      }
      return result;
    });
  };
  const auto binary = [&](auto formula) { return of.operator()<u32, u32>(formula); };
  if (op.has("ftz") || op.has("sat") || op.has("xorsign")) return {};
  if (op.is("add")) return binary(std::plus<double>());
  if (op.is("sub")) return binary(std::minus<double>());
  if (op.is("mul")) return binary(std::multiplies<double>());
  if (op.is("fma")) return of.operator()<u32, u32, u32>([](double a, double b, double c) { return a * b + c; });
  if (op.is("neg")) return of.operator()<u32>(std::negate<double>());
  if (op.is("abs")) return of.operator()<u32>([](double a) { return std::abs(a); });
  if (!op.is("min") && !op.is("max")) return {};
  return binary([is_max = op.is("max"), keeps_nan = op.has("NaN")](double a, double b) {
    return extreme(a, b, is_max, keeps_nan);
  });
}

inline Run conversion(const Opcode& op) {
  const Name to = op.type(1), from = op.type();
  if (to == "tf32" || op.has("pack")) return {};
  const SmallFloat *small_to = small_float(to), *small_from = small_float(from);
  const bool is_to_integer = !small_to && to[0] != 'f', is_from_integer = !small_from && from[0] != 'f';
  const u32 to_bits = small_to ? small_to->bits : op.bits(1), from_bits = small_from ? small_from->bits : op.bits();
  const bool is_to_signed = to[0] == 's', is_from_signed = from[0] == 's', clamps = op.has("sat");
  if (is_to_integer && is_from_integer && !clamps) {
    return lanewise<u64>(
        [=](u64 a) { return extended(extended(a, from_bits, is_from_signed), to_bits, is_to_signed); });
  }
  const bool is_whole = op.has("rni") || op.has("rzi") || op.has("rmi") || op.has("rpi");
  const auto convert = [=, flushes = op.has("ftz"), relu = op.has("relu"), finite = op.has("satfinite")](u64 a) -> u64 {
    double value = small_from ? small_from->decode(a) : from_bits == 32 ? as<float>(a) : as<double>(a);
    if (is_from_integer) value = is_from_signed ? double(i64(extended(a, from_bits, true))) : low_bits(a, from_bits);
    if ((flushes && std::abs(value) < 0x1p-126) || (relu && value <= 0)) value = relu ? 0 : value * 0;
    if (is_whole) value = std::nearbyint(value);
    if (is_to_integer) {
      const double end = power_of_two(to_bits - is_to_signed);
      if (value >= end) return low_bits(~0ull, to_bits - is_to_signed);
      return value > 0 ? u64(value) : value < 0 && is_to_signed ? i64(std::max(value, -end)) : 0;
    }
    if (clamps) value = value > 0 ? std::min(value, 1.0) : 0;
    return small_to ? small_to->encode(value, finite) : to_bits == 32 ? bits_of(float(value)) : bits_of(value);
  };
  if (!to.ends_with("x2")) return lanewise<u64>(convert);
  if (from.ends_with("x2"))
    return lanewise<u64>([=](u64 a) { return convert(a >> from_bits) << to_bits | convert(a); });
  return lanewise<u64, u64>([=](u64 high, u64 low) { return convert(high) << to_bits | convert(low); });
}

// Also packs registers into one, and unpacks one.
inline Run move(const Opcode& op) {
  const Run copy = lanewise<u64>(std::identity());
  if (op.type()[0] != 'b') return copy;
  const Run repack = each_lane([bits = op.bits()](Warp& warp, const Operands& operands, u32 lane) {
    const u32 to = operands[0].slots.size(), from = operands[1].slots.size();
    u64 whole = 0;
    for (u32 at = 0; at < from; ++at)
      whole |= low_bits(warp.values(operands[1], at)[lane], bits / from) << bits / from * at;
    for (u32 at = 0; at < to; ++at) warp.values(operands[0], at)[lane] = whole >> bits / to * at;
  });
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    return (operands[0].slots.size() == operands[1].slots.size() ? copy : repack)(warp, operands, lanes);
  };
}

inline Run with_rounding(const Opcode& op, Run run) {
  const int mode = op.mentions("rz")   ? FE_TOWARDZERO
                   : op.mentions("rm") ? FE_DOWNWARD
                   : op.mentions("rp") ? FE_UPWARD
                                       : FE_TONEAREST;
  if (!run || mode == FE_TONEAREST) return run;
  return [=](Warp& warp, const Operands& operands, u32 lanes) {
    std::fesetround(mode);
    run(warp, operands, lanes);
    std::fesetround(FE_TONEAREST);
    return 0u;
  };
}

inline Run arithmetic(const Opcode& op) {
  const Name& type = op.type();
  if (op.is("mov")) return move(op);
  if (op.is("selp")) return lanewise<u64, u64, bool>([](u64 a, u64 b, bool first) { return first ? a : b; });
  if (op.is("cvt")) return with_rounding(op, conversion(op));
  if (type == "f32") return with_rounding(op, float_instruction<float>(op));
  if (type == "f64") return with_rounding(op, float_instruction<double>(op));
  if (small_float(type) || type.ends_with("x2")) return paired_instruction(op);
  if (Run run = op.has("cc") || op.has("sat") ? Run() : bit_instruction(op)) return run;
  if (type == "s16") return integer_instruction<i16>(op);
  if (type == "s32") return integer_instruction<i32>(op);
  if (type == "s64") return integer_instruction<i64>(op);
  if (type == "u16" || type == "b16") return integer_instruction<u16>(op);
  if (type == "u32" || type == "b32") return integer_instruction<u32>(op);
  if (type == "u64" || type == "b64") return integer_instruction<u64>(op);
  return {};
}
