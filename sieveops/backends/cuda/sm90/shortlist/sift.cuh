// Takes a sheet's logits to their rows' slots: all of them for a short row or a sample, or else those past the gate.
#pragma once
#include "sm90/shortlist/lists.cuh"
#include "sm90/shortlist/sheet.cuh"

// To sift, a lane takes a whole row of the sheet, or half of one if that leaves enough lanes.
constexpr int SIFTED_ROWS = SHEET_ROWS <= 16 ? 16 : 32;
constexpr int SIFTED_KEYS = SIFTED_ROWS;
static_assert(SHEET_ROWS <= 32, "a lane stands for each row");

// What becomes of the logits of the rows whose queries a block holds. Rows past the last pass and copy nothing.
struct GroupRules {
  Gate gates[32];
  int lengths[32], kept_from[32], copied_ends[32];
  struct alignas(16) Whole {
    int first_row;   // within the run
    int plain_end;   // before it no row has ended or reached its last kept positions
    int copied_end;  // the furthest of any row
    int gated_end;
  } whole;
};

INLINE u8* slot_of(const Params& params, u32 row) {
  return static_cast<u8*>(params.out) + static_cast<u64>(row) * static_cast<u32>(params.out_stride);
}

// For a tile in which a row ends, or keeps positions.
INLINE void mark_ends(Sheet& sheet, const GroupRules& rules, const Shortlists& lists, const WarpTile& tile) {
  const u32 position = tile.position + lane_index();
  const bool is_seen = tile.seen >> lane_index() & 1;
#pragma unroll 2
  for (int row = 0; row < SHEET_ROWS; ++row) {
    const bool is_past = position >= rules.lengths[row];
    if (is_past || (is_seen && (position < lists.keep_first || position >= rules.kept_from[row])))
      sheet.logits[row][lane_index()] = is_past ? not_a_number() : infinity();
  }
  __syncwarp();
}

// Eight lanes copy a row. A slot's width is a multiple of the sheet's.
INLINE void copy_rows(const Params& params, const Sheet& sheet, const GroupRules& rules, int first_row, int position) {
  const int first = lane_index() / 8, key = lane_index() % 8 * 4;
  u8* const out = slot_of(params, first_row + first) + (position + key) * sizeof(float);
#pragma unroll
  for (int step = 0; step < SHEET_ROWS; step += 4) {
    if (position < rules.copied_ends[first + step]) {
      const float4 four = *reinterpret_cast<const float4*>(&sheet.logits[first + step][key]);
      *reinterpret_cast<float4*>(out + step * params.out_stride) = four;
    }
  }
}

// A lane's candidates in the sheet, and their place in the row's list, which takes a while to come back.
struct Claim {
  u32 mask, place;
  int row;
  u32 position, cell;  // of bit 0
};

INLINE Claim claim_places(const Sheet& sheet, const GroupRules& rules, const Shortlists& lists, int first_row,
                          int position) {
  const int row = lane_index() % SIFTED_ROWS;
  const Gate gate = rules.gates[row];
  const float bound = position < gate.early_end ? gate.early_bound : gate.bound;
  // Bit b stands for key `first_key ^ b`, so that neighbouring rows read different banks.
  const u32 first_key = lane_index() / SIFTED_ROWS * SIFTED_KEYS ^ row % 8 * 4;
  const u32 cell = shared_address(&sheet.logits[min(row, SHEET_ROWS - 1)][first_key]);
  Claim claim = {0, 0, first_row + row, position + first_key, cell};
#pragma unroll
  for (int key = SIFTED_KEYS - 4; key >= 0; key -= 4) {
    const uint4 four = memory::load_shared(cell ^ key * sizeof(float));
    const u32 words[4] = {four.x, four.y, four.z, four.w};
    // A NaN difference has a clear sign, and no bound is -0.
#pragma unroll
    for (int i = 3; i >= 0; --i)
      claim.mask = __funnelshift_l(__float_as_uint(bound - __uint_as_float(words[i])), claim.mask, 1);
  }
  if (claim.mask) claim.place = atomicAdd(lists.counts + claim.row, __popc(claim.mask));
  return claim;
}

// The sheet must be as it was for the claim. Once a list has overflowed, what it holds does not matter.
INLINE void append(const Params& params, const Shortlists& lists, const Claim& claim) {
  const bool fits = claim.place <= lists.capacity() - __popc(claim.mask);
  u32 mask = fits ? claim.mask : 0;
  // From the last place down, so that the mask is all that the loop changes.
  const uint2* const first = reinterpret_cast<uint2*>(slot_of(params, claim.row)) + claim.place;
#pragma unroll 1
  while (__any_sync(FULL_WARP, mask)) {
    asm volatile(
        "{\n.reg .pred left;\n.reg .b32 bit, word, score, position;\n.reg .b64 out;\nsetp.ne.u32 left, %0, 0;\n"
        "bfind.u32 bit, %0;\nshl.b32 word, 1, bit;\nxor.b32 %0, %0, word;\n"
        "shl.b32 word, bit, 2;\nxor.b32 word, word, %1;\n@left ld.shared.b32 score, [word];\n"
        "xor.b32 position, bit, %3;\npopc.b32 word, %0;\nmad.wide.u32 out, word, 8, %2;\n"
        "@left st.global.v2.b32 [out], {score, position};\n}"
        : "+r"(mask)
        : "r"(claim.cell), "l"(first), "r"(claim.position)
        : "memory");
  }
}

// The whole warp calls it with a filled sheet.
INLINE Claim sift(const Params& params, Sheet& sheet, const GroupRules& rules, const Shortlists& lists,
                  const WarpTile& tile) {
  const GroupRules::Whole whole = rules.whole;
  const int position = tile.position;
  // The votes show the compiler that the branches are uniform.
  if (UNLIKELY(__any_sync(FULL_WARP, position < lists.keep_first || position > whole.plain_end - WARP_KEYS)))
    mark_ends(sheet, rules, lists, tile);
  if (__any_sync(FULL_WARP, position < whole.copied_end)) copy_rows(params, sheet, rules, whole.first_row, position);
  if (__any_sync(FULL_WARP, position < whole.gated_end))
    return claim_places(sheet, rules, lists, whole.first_row, position);
  return {};
}
