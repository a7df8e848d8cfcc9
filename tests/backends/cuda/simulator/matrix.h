// Matrix fragments, mma.sync and wgmma. 16-bit products are summed in plain fp32, and fp8 ones truncated.
#pragma once
#include "memory.h"

constexpr int MOST_DEPTH = 32, MOST_COLUMNS = 256;
constexpr float FP8_SUM_UNITS = 1 << 13;  // in the leading bit of a sum's largest term

inline float leading_bit(float value) { return std::bit_cast<float>(std::bit_cast<u32>(value) & 0x7f800000); }

// A warp's 16 rows of a product.
struct Product {
  const SmallFloat *a_type, *b_type;
  int columns, depth;
  float a[16][MOST_DEPTH], b[MOST_DEPTH][MOST_COLUMNS];

  Product(const SmallFloat* a_type, const SmallFloat* b_type, int columns, int depth)
      : a_type(a_type), b_type(b_type), columns(columns), depth(depth) {}

  // Visits the elements of a fragment of `row_groups` times 8 rows, with their row and their place along K.
  template <class Visit>
  static void unpack(Warp& warp, const Operand& words, const SmallFloat& type, int row_groups, Visit visit) {
    const int in_word = 32 / type.bits;
    for (u32 word = 0; word < words.slots.size(); ++word) {
      for (int lane = 0; lane < 32; ++lane) {
        const int row = lane / 4 + word % row_groups * 8, first = (word / row_groups * 4 + lane % 4) * in_word;
        for (int at = 0; at < in_word; ++at) visit(row, first + at, type.decode(warp.values(words, word)[lane], at));
      }
    }
  }

  void read_a(Warp& warp, const Operand& words) {
    unpack(warp, words, *a_type, 2, [&](int row, int k, float value) { a[row][k] = value; });
  }

  // Each term, the earlier sum among them, is cut to whole units of the largest one. So is the result.
  void add_truncated(int row, float* sums) const {
    float scales[MOST_COLUMNS], units[MOST_COLUMNS] = {};
    for (int column = 0; column < columns; ++column) scales[column] = std::max(leading_bit(sums[column]), 0x1p-100f);
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < columns; ++column)
        scales[column] = std::max(scales[column], leading_bit(a[row][k]) * leading_bit(b[k][column]));
    }
    for (int column = 0; column < columns; ++column) scales[column] = FP8_SUM_UNITS / scales[column];
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < columns; ++column)
        units[column] += std::trunc(a[row][k] * b[k][column] * scales[column]);
    }
    for (int column = 0; column < columns; ++column) {
      const float sum = (units[column] + std::trunc(sums[column] * scales[column])) / scales[column];
      sums[column] = std::bit_cast<float>(std::bit_cast<u32>(sum) & ~0x3ffu);
    }
  }

  void add_in_fp32(int row, float* sums) const {
    float products[MOST_COLUMNS] = {};
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < columns; ++column) products[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < columns; ++column) sums[column] += products[column];
  }

  void write(Warp& warp, const Operand& results, const Operand* addends, float sign = 1) const {
    float sums[16][MOST_COLUMNS];
    const auto sum_of = [&](int at, int lane) -> float& {
      return sums[lane / 4 + at / 2 % 2 * 8][at / 4 * 8 + lane % 4 * 2 + at % 2];
    };
    for (int at = 0; at < columns / 2; ++at) {
      const u64* before = addends ? warp.values(*addends, at) : nullptr;
      for (int lane = 0; lane < 32; ++lane) sum_of(at, lane) = before ? sign * as<float>(before[lane]) : 0;
    }
    for (int row = 0; row < 16; ++row) a_type->bits == 8 ? add_truncated(row, sums[row]) : add_in_fp32(row, sums[row]);
    for (int at = 0; at < columns / 2; ++at) {
      u64* to = warp.values(results, at);
      for (int lane = 0; lane < 32; ++lane) to[lane] = bits_of(sign * sum_of(at, lane));
    }
  }
};

// Visits `rows` rows of an operand in shared memory, from row `first` on, as its wgmma descriptor lays them out.
template <class Visit>
void read_described(Warp& warp, u64 descriptor, const SmallFloat& type, bool is_mn_major, int first, int rows,
                    std::vector<Chunk*>& held, Visit visit) {
  const auto field = [&](int from) { return u32(descriptor >> from & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  if (descriptor >> 49 & 7) fault("the simulator lacks a descriptor's base offset");
  const u32 width = mode ? 256 >> mode : 16, in_chunk = 128 / type.bits;
  for (int chunk = 0; chunk < 2 * rows; ++chunk) {
    const u32 row = first + (is_mn_major ? chunk / 16 * 8 : chunk / 2),
              k = is_mn_major ? chunk % 16 : chunk % 2 * in_chunk;
    u32 offset = start;
    if (is_mn_major)
      offset += 2 * row % width + k % 8 * width + 2 * row / width * (mode ? leading : stride) +
                k / 8 * (mode ? stride : leading);
    else offset += row % 8 * width + row / 8 * stride + chunk % 2 * (mode ? 16 : leading);
    offset ^= (offset >> 7 & (width / 16 - 1)) << 4;
    const u8* bytes = shared_bytes(warp, warp.block->rank << RANK_SHIFT | offset, 16, Access::read);
    held.push_back(&begin_async_read(*warp.block, offset));
    for (u32 at = 0; at < in_chunk; ++at) {
      const float value = type.values[type.bits == 8 ? bytes[at] : reinterpret_cast<const u16*>(bytes)[at]];
      visit(row - first + (is_mn_major ? at : 0), k + (is_mn_major ? 0 : at), value);
    }
  }
}

// The sums are written at once, since ptxas itself guards their registers. Shared operands are held until the wait.
inline void wgmma(Product& product, Warp& warp, const Operands& operands) {
  const auto scalar = [&](u32 at) { return at < operands.size() ? warp.values(operands[at])[0] : 0; };
  const bool is_a_shared = operands[1].slots.size() == 1;
  for (int at : {is_a_shared ? 1 : 2, 2}) {
    if (std::count(warp.values(operands[at]), warp.values(operands[at]) + 32, scalar(at)) < 32)
      fault("a descriptor differs between lanes");
  }
  std::vector<Chunk*> held;
  if (!is_a_shared) product.read_a(warp, operands[1]);
  else
    read_described(warp, scalar(1), *product.a_type, scalar(6), warp.index % 4 * 16, 16, held,
                   [&](int row, int k, float value) { product.a[row][k] = value; });
  read_described(warp, scalar(2), *product.b_type, scalar(6 + is_a_shared), 0, product.columns, held,
                 [&](int column, int k, float value) { product.b[k][column] = value; });
  product.write(warp, operands[0], scalar(3) & 1 ? &operands[0] : nullptr, i32(scalar(4)) * i32(scalar(5)));
  warp.matrix_work.push_back({[held = std::move(held)] {
    for (Chunk* chunk : held) --chunk->readers;
  }});
}

inline Run multiplication(const Opcode& op) {
  const bool is_warpgroup = op.is("wgmma");
  const auto shape =
      std::ranges::find_if(op.parts, [](const Name& part) { return part[0] == 'm' && isdigit(part[1]); });
  int rows, columns, depth;
  sscanf(shape->c_str(), "m%dn%dk%d", &rows, &columns, &depth);
  const SmallFloat *a_type = small_float(op.type(2 - is_warpgroup)), *b_type = small_float(op.type(1 - is_warpgroup));
  if (!a_type || !b_type || op.type(3 - is_warpgroup) != "f32" || rows % 16 || op.mentions("sp")) return {};
  return whole_warp([=](Warp& warp, const Operands& operands) {
    Product product(a_type, b_type, columns, depth);
    if (is_warpgroup) return wgmma(product, warp, operands);
    product.read_a(warp, operands[1]);
    Product::unpack(warp, operands[2], *b_type, 1,
                    [&](int column, int k, float value) { product.b[k][column] = value; });
    product.write(warp, operands[0], &operands[3]);
  });
}

// ldmatrix and stmatrix.
inline Run fragment_move(const Opcode& op) {
  return whole_warp([loads = op.is("ldmatrix"), transposes = op.has("trans")](Warp& warp, const Operands& operands) {
    const Operand& words = operands[!loads];
    u16* rows[32];
    for (u32 row = 0; row < 8 * words.slots.size(); ++row) {
      rows[row] = reinterpret_cast<u16*>(
          shared_bytes(warp, warp.address(operands[loads], row), 16, loads ? Access::read : Access::write));
    }
    for (u32 matrix = 0; matrix < words.slots.size(); ++matrix) {
      for (int lane = 0; lane < 32; ++lane) {
        const auto element = [&](int column) -> u16& {
          return transposes ? rows[8 * matrix + column][lane / 4] : rows[8 * matrix + lane / 4][column];
        };
        u16 &low = element(lane % 4 * 2), &high = element(lane % 4 * 2 + 1);
        u64& word = warp.values(words, matrix)[lane];
        if (loads) word = u32(high) << 16 | low;
        else low = word, high = word >> 16;
      }
    }
  });
}

inline Run matrix_instruction(const Opcode& op) {
  if (op.is("ldmatrix") || op.is("stmatrix")) return fragment_move(op);
  if (op.is("mma") || op.has("mma_async")) return multiplication(op);
  if (!op.is("wgmma")) return {};
  return whole_warp(
      [commits = op.has("commit_group"), waits = op.has("wait_group")](Warp& warp, const Operands& operands) {
        if (commits) warp.matrix_work.push_back({.ends_group = true});
        if (waits) finish_groups(warp.matrix_work, warp.values(operands[0])[0]);
      });
}
