// What the attention kernels are given, and which part of it a block takes.
//
// A task is one query row and one group of heads. A cluster takes a task, and its blocks deal the tiles of keys out in
// turn. key_layout.py derives a variant's macros from the format's description:
//
//   KEY_DIM, VALUE_DIM    of a key, and of its values, which a rope may follow
//   TAIL_DIM              a query's last dimensions, which may lie in a tensor of their own
//   FP8_DIM               how many leading dimensions are e4m3; a token's record begins with them
//   OPERAND, PLAIN_OFFSET the 16-bit element of the other dimensions and of the queries, and where the former lie
//   SCALE_ELEMENT         of the scales, each of which covers SCALE_DIM dimensions
//   SCALE_SECTION_BYTES   a token's scales after all the records of its page; if 0, they follow its e4m3 values
//   MICROSCALED           each cache holds MXFP8 or NVFP4 records, as `fp4_sources` says. The other macros describe
//                         the former, or the 16-bit keys that a kernel makes of both
#pragma once
#include "include/block.cuh"
#include "include/cluster.cuh"
#include "include/codec.cuh"
#include "include/copy.cuh"
#include "include/matrix.cuh"
#include "include/memory.cuh"
#include "include/registers.cuh"
#include "sm90/attention/balanced/scratch.cuh"
#include "sm90/attention/key_source.cuh"
#include "sm90/attention/prefill/groups.cuh"
#include "sm90/attention/row_list.cuh"

// A launch takes a range of rows, or what an earlier kernel has listed: rows, or groups that share a gather.
// In a balanced launch, blocks take equal ranges of all rows' keys, and so parts of rows.
enum class Tasks { range_of_rows, listed_rows, listed_groups, balanced_rows };
#ifndef TASKS
#define TASKS range_of_rows
#endif
constexpr bool BALANCED = Tasks::TASKS == Tasks::balanced_rows;
constexpr bool LISTED = Tasks::TASKS != Tasks::range_of_rows && !BALANCED;
constexpr bool GROUPED = Tasks::TASKS == Tasks::listed_groups;

constexpr bool ROPE = KEY_DIM > VALUE_DIM;
constexpr bool QUANTIZED = FP8_DIM > 0;
constexpr bool SCALES_APART = SCALE_SECTION_BYTES > 0;
constexpr int RECORD_BYTES = PLAIN_OFFSET + 2 * (KEY_DIM - FP8_DIM);

struct HeadRows {
  u16* data;
  i64 row_stride, head_stride;

  INLINE u16* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Groups {
  const u32* masks;
  int* given_up;     // a flag for each group
  int* direct_list;  // which takes the rows of those that are
  int mask_words;    // of each group
  int head_shift;    // log2 of a row's padded heads
};

struct Params {
  KeySource sources[2];
  HeadRows q, q_tail, out;
  const float* sink;
  float* lse;
  float* max;
  float scale_log2;  // the softmax scale times log2(e): scores are kept in base 2
  int num_sources, heads, head_groups, splits;
  u32 first_task, end_task;  // of a range. A list of rows has at most `end_task`
  u32 fp4_sources;           // a bit for each
  const int* list;
  Groups groups;
  int workers;  // in a balanced launch; a worker is a block for each group of heads
  u8* scratch;
};

INLINE Scratch scratch_of(const Params& params) { return {params.scratch, params.workers, params.heads}; }

// A balanced grid has the groups of heads along x and the workers along y. Its tasks are numbered by their rows.
INLINE const Boundary& range_begin(const Params& params) { return scratch_of(params).boundaries[blockIdx.y]; }
INLINE const Boundary& range_end(const Params& params) { return scratch_of(params).boundaries[blockIdx.y + 1]; }

// From one of a block's tasks to its next.
INLINE u32 task_step() { return BALANCED ? 1 : gridDim.x; }

// Whether a cluster shares each task.
INLINE bool is_split(const Params& params) { return !BALANCED && params.splits > 1; }

using mbarrier::PipelineState;

// A block's part in a task.
struct Task {
  int row, first_head, split;
};

// A listed or balanced launch may ask these only once its inputs are written.
INLINE bool is_task(const Params& params, u32 task_id) {
  if constexpr (BALANCED) return task_id < range_end(params).row + range_end(params).is_inside_row();
  return task_id < (LISTED ? list_length(params.list) * params.head_groups : params.end_task);
}

// Every thread calls it first. A block whose tasks an earlier kernel has chosen can prepare nothing, and may have none.
INLINE bool has_no_task(const Params& params) {
  if constexpr (!LISTED && !BALANCED) return false;
  wait_for_inputs();
  return !is_task(params, BALANCED ? range_begin(params).row : blockIdx.x);
}

INLINE int row_at(const Params& params, u32 index) {
  return !LISTED ? index : index < list_length(params.list) ? list_entry(params.list, index) : 0;
}

struct RowHead {
  int row, head;
};

// What a head of a task stands for. The row of a group's task is the group's number.
INLINE RowHead row_and_head(const Params& params, int row, int head) {
  if (!GROUPED) return {row, head};
  const int shift = params.groups.head_shift;
  return {row * (GROUP_HEADS >> shift) + (head >> shift), head & ((1 << shift) - 1)};
}

// Where a task's results go. A piece of a row goes to scratch, and leaves its sink to balanced/join.cu.
struct Output {
  const Params& params;
  bool is_piece;
  int row;  // or the piece's slot

  INLINE const float* sink() const { return is_piece ? nullptr : params.sink; }
  INLINE float* lse() const { return is_piece ? scratch_of(params).lses : params.lse; }
  INLINE float* max() const { return is_piece ? scratch_of(params).maxima : params.max; }
  INLINE i64 head_stride() const { return is_piece ? VALUE_DIM : params.out.head_stride; }
  INLINE u16* at(int head) const {
    if (is_piece) return scratch_of(params).outs + (static_cast<i64>(row) * params.heads + head) * VALUE_DIM;
    return params.out.at(row, head);
  }
};

INLINE Output output_of(const Params& params, const Task& task) {
  if constexpr (BALANCED) {
    const bool continues_row = task.row == range_begin(params).row && range_begin(params).is_inside_row();
    if (continues_row || task.row == range_end(params).row)
      return {params, true, Scratch::slot(blockIdx.y, continues_row)};
  }
  return {params, false, task.row};
}

// Heads past the last one repeat it; their results are dropped.
INLINE const u16* query_at(const Params& params, int task_row, int task_head, int dim) {
  auto [row, head] = row_and_head(params, task_row, task_head);
  head = min(head, params.heads - 1);
  constexpr int TAIL = KEY_DIM - TAIL_DIM;
  return dim < TAIL ? params.q.at(row, head) + dim : params.q_tail.at(row, head) + (dim - TAIL);
}

// The second cache is dealt from the last block backwards, to even out the remainders.
template <int KEYS>
INLINE u32 first_tile_of(const Params& params, const Task& task, int source) {
  if constexpr (BALANCED) return task.row == range_begin(params).row ? range_begin(params).columns[source] / KEYS : 0;
  return source ? params.splits - 1 - task.split : task.split;
}

// Those of a row's columns that do not lie past this block's range.
INLINE u32 columns_in_range(const Params& params, const Task& task, int source, u32 columns) {
  return BALANCED && task.row == range_end(params).row ? min(columns, range_end(params).columns[source]) : columns;
}

template <int KEYS>
INLINE int tiles_of(const Params& params, const Task& task, int source, u32 columns) {
  if constexpr (BALANCED)
    return max(static_cast<int>(ceil_div<u32>(columns, KEYS) - first_tile_of<KEYS>(params, task, source)), 0);
  return (ceil_div<u32>(columns, KEYS) + params.splits - 1 - first_tile_of<KEYS>(params, task, source)) / params.splits;
}

INLINE bool is_fp4(const Params& params, int source) { return MICROSCALED && params.fp4_sources >> source & 1; }

INLINE int record_bytes(bool is_fp4) {
  if constexpr (MICROSCALED) return is_fp4 ? VALUE_DIM / 2 + VALUE_DIM / 16 : VALUE_DIM + VALUE_DIM / 32;
  else return RECORD_BYTES;
}

// Brings a record into L2.
INLINE void prefetch_record(const u8* record, bool is_fp4) {
#pragma unroll
  for (int byte = 0; byte < record_bytes(false) + 128 - 16; byte += 128)
    memory::prefetch(record + min(byte, record_bytes(is_fp4) - 16));
}

// The distance from a record to its scales, where those lie apart.
INLINE int distance_to_scales(const KeySource& source, Location at) {
  return (source.batch.page_size - at.offset) * RECORD_BYTES + at.offset * SCALE_SECTION_BYTES;
}

// Starts the chain of index, table entry and key from L2 instead of memory. L2 is coherent, so this may run before
// the inputs are written.
template <int HEADS, int GROUP>
INLINE void prefetch_inputs(const Params& params, const Task& task) {
  constexpr int INTS_PER_LINE = 32, LINES_PER_HEAD = KEY_DIM / 64;
  const KeySource& source = params.sources[0];
  const BatchView& batch = source.batch;
  const int entry = threadIdx.x * INTS_PER_LINE;
  if (source.indices && entry < source.width) memory::prefetch(source.indices + task.row * source.index_stride + entry);
  if (batch.table && !batch.bounds && static_cast<i64>(entry) * batch.page_size < batch.limit) {
    const int request = task.row / batch.rows_each;
    memory::prefetch(batch.table + request * batch.table_stride + entry);
    if (entry == 0) memory::prefetch(batch.lengths + (batch.compress_ratio ? request : task.row));
  }
  for (int line = threadIdx.x; line < HEADS * LINES_PER_HEAD; line += GROUP)
    memory::prefetch(query_at(params, task.row, task.first_head + line / LINES_PER_HEAD, line % LINES_PER_HEAD * 64));
}
