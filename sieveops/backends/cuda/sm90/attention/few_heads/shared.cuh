// The few-heads kernel's roles, and the shared memory through which they hand tiles on.
#pragma once
#include "sm90/attention/exchange.cuh"
#include "sm90/attention/softmax.cuh"

constexpr int HEADS = 16;
constexpr int SCORE_WARPS = 4, VALUE_WARPS = 8, PRODUCERS = 4;  // warps, in this order
constexpr int THREADS = (SCORE_WARPS + VALUE_WARPS + PRODUCERS) * 32;
constexpr int SCORE_BARRIER = 1, PRODUCER_BARRIER = 2;

constexpr int TILE = 32;
// Fewer empty tiles take no longer than the search for padding. The producers and the score warps each search for
// themselves, and come to the same answer.
constexpr int FEWEST_COLUMNS_TO_TRIM = 9 * TILE;
constexpr int SLICE_DIM = VALUE_DIM / VALUE_WARPS;
constexpr int KEY_GROUPS = TILE / 8;
constexpr int KEY_STEPS = TILE / 16;
// To keep ldmatrix free of bank conflicts, fp8 rows are an odd number of 16 bytes, and 16-bit rows are swizzled.
constexpr int ROW_BYTES = QUANTIZED ? RECORD_BYTES | 16 : RECORD_BYTES;
constexpr int QUERY_ROW_BYTES = 2 * KEY_DIM + 16;

constexpr int SCALES = QUANTIZED ? FP8_DIM / SCALE_DIM : 1;
constexpr int SCALE_TERMS = QUANTIZED && SCALE_ELEMENT == codec::FP32 ? 2 : 1;  // bf16 terms that add up to a scale
// Where dimension 0 would lie in a record, were all dimensions 16 bits wide like those after the fp8 ones.
constexpr u32 PLAIN_ORIGIN = static_cast<u32>(PLAIN_OFFSET - 2 * FP8_DIM);

constexpr float LOWEST = -3e38f;  // finite, so that a masked score minus it is not NaN
constexpr int EXPONENT_BIAS = 127;
constexpr int LOWEST_TOP = 16, HIGHEST_TOP = 253;
// Scales make up this much of the 2^120 that widened values lack: all that a weight under 2^16 leaves room for.
constexpr int SCALE_LIFT = 108;

// What a thread's two heads' weights are relative to: they are exp2(score - reference), and the scales are divided by
// the power of two whose biased exponent is `top`.
struct alignas(16) TileHeader {
  float references[2];
  int top;
  u32 flags;
};
constexpr u32 HAS_KEYS = 1, ENDS_ROW = 2;
constexpr u32 LONG_SCALES = 4;  // some scale needs its second term

// The keys of a tile that one lane of a quad has in its fragments.
template <class T>
struct alignas(sizeof(T) * TILE / 4) OwnKeys {
  T of[TILE / 4];
};

struct TileWeights {
  uint4 fragments[KEY_STEPS][32];
  TileHeader headers[HEADS / 2];
  OwnKeys<u16> scales[SCALES][SCALE_TERMS][4];
};

// One head's softmax over some keys. The output is divided by the sum of the weights as they were rounded.
struct alignas(16) Summary {
  float reference, total, rounded_total, max;
};

// A piece is what one warp sends at once: 8 heads by 16 dimensions.
using Piece = float4[32];
static_assert(PIECES * sizeof(Piece) == sizeof(float[HEADS][VALUE_DIM]));

struct StageBarriers {
  mbarrier::Barrier full, weights_ready, empty;
  u32 seen;  // a bit for each key; a byte from each producer
};

// How producers hand a tile of microscaled records to the value warps, which widen it.
struct Landing {
  enum Contents : u32 { FP8_RECORDS, FP4_RECORDS, NO_MORE_TILES };

  mbarrier::Barrier landed;
  Contents contents;
};

// What is handed on once a row.
struct RowState {
  alignas(16) u8 query[HEADS][QUERY_ROW_BYTES];
  float query_unscales[HEADS];
  OwnKeys<float> scales[SCORE_WARPS][SCALES][4];
  Summary scorer_summaries[SCORE_WARPS][HEADS];
  Summary block_summaries[MOST_SPLITS][HEADS];
  // They turn the block's sums into its own output. The sink's stands apart, as their product may underflow.
  float2 factors[HEADS];
  float block_shares[MOST_SPLITS][HEADS], shares_beside_sink[HEADS];  // the same for the blocks' outputs
  uint4 used_by_score_warp, used_by_producer;                         // columns, for padding.cuh
  mbarrier::Barrier factors_ready, factors_read, summaries_delivered, pieces_delivered;
};

constexpr int STAGE_BYTES = TILE * ROW_BYTES;
constexpr int STAGES = (SHARED_BYTES - sizeof(RowState)) / (STAGE_BYTES + sizeof(TileWeights) + sizeof(StageBarriers));

struct alignas(128) BesideTiles : RowState {
  TileWeights weights[STAGES];
  StageBarriers barriers[STAGES];
};

// A split row's pipeline is shorter and leaves room for the pieces, so that they can come while the block still works.
constexpr int SPLIT_STAGES = (SHARED_BYTES - sizeof(BesideTiles) - SLOTS * sizeof(Piece)) / STAGE_BYTES;

struct Shared : BesideTiles {
  alignas(128) u8 tiles[STAGES][STAGE_BYTES];

  INLINE Piece* pieces() { return reinterpret_cast<Piece*>(tiles[SPLIT_STAGES]); }
  INLINE Landing* landings() { return reinterpret_cast<Landing*>(reinterpret_cast<u8*>(this) + SHARED_BYTES) - STAGES; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SPLIT_STAGES >= SCORE_WARPS);
static_assert(!MICROSCALED || (sizeof(Shared) + STAGES * sizeof(Landing) <= SHARED_BYTES &&
                               SLOTS * sizeof(Piece) <= (STAGES - SPLIT_STAGES) * STAGE_BYTES),
              "no room for the landings");

INLINE int pipeline_stages(const Params& params) { return is_split(params) ? SPLIT_STAGES : STAGES; }

// Clusters take the tasks in turn. A cluster of several blocks has only one.
struct Scheduler {
  u32 task_id;
  u32 parity = 0;
  u32 listed = 0;  // rows, each of which is one task
  int listed_row = 0;

  INLINE explicit Scheduler(const Params& params)
      : task_id(BALANCED ? range_begin(params).row : cluster::index() + params.first_task) {
    if constexpr (LISTED) listed = list_length(params.list), read_row(params);
  }
  INLINE bool has_task(const Params& params) const { return LISTED ? task_id < listed : is_task(params, task_id); }
  INLINE void advance(const Params& params) {
    task_id += task_step(), parity ^= 1;
    if constexpr (LISTED) read_row(params);
  }
  // A list of all the rows needs no reading.
  INLINE void read_row(const Params& params) {
    listed_row = listed == params.end_task || task_id >= listed ? task_id : list_entry(params.list, task_id);
  }
  INLINE Task task(const Params& params) const {
    if constexpr (BALANCED) return {static_cast<int>(task_id), static_cast<int>(blockIdx.x) * HEADS, 0};
    if constexpr (LISTED) return {listed_row, 0, 0};
    const u32 row = params.head_groups == 1 ? task_id : task_id / params.head_groups;
    return {static_cast<int>(row), static_cast<int>(task_id - row * params.head_groups) * HEADS,
            static_cast<int>(cluster::rank())};
  }
};

// Where 16 bytes of a key's record lie in its stage.
INLINE u32 place_in_stage(int key, u32 byte) { return key * ROW_BYTES + (QUANTIZED ? byte : byte ^ key % 8 * 16); }

INLINE float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }
