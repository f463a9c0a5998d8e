// One call as its kernels see it, and how its blocks are shared among torch's threads.
#pragma once

#include "entry.h"
#include "vector.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// A set of these says which kernels a call may take.
enum Kernel { TILES = 1, FEW_ROWS = 2 };

// How a call stands to those whose arguments follow its own. It may still run apart from them.
enum Link {
  ALONE,
  SIBLINGS,      // all read the same left operand
  CHAIN,         // its only result is the next one's left operand, and nothing else reads that
  FORCED_CHAIN,  // for the self-check, whose rows are too few for a chain to pay
};

constexpr i64 MOST_CHAINED_TENSORS = 20;  // three operands, sixteen side inputs and a result

// What the caller passes first. arguments.py writes these two structs.
struct Sizes {
  i64 link, kernels, l2_bytes, checks_indices;
  i64 batch, m, n, k, groups;
  i64 scale_k, scale_n;  // how many places of an int8 weight share a scale; 0 for all
};

// Strides count elements.
struct Argument {
  i64 rows, columns, row_stride, column_stride, batch_stride;
};

struct Layout {
  i64 row_stride, column_stride, batch_stride;
  i64 group_rows;      // how many rows of the product share one row of this tensor
  i64 streamed_bytes;  // those of an element, if the epilogue goes through the tensor once; else 0
};

struct Call;

// Some rows and columns of the result. Rows count through the whole batch.
struct Block {
  i64 row, rows, column, columns;
};

// A block, and the parts of the operands that it comes from.
struct Task : Block {
  i64 matrix, top;  // the first row counts from the start of that matrix of the batch
  i64 first_depth, depth;
};

// What a prologue finds for one row beside its integers, such as its scale.
struct RowValues {
  float values[4];
};

// Sums of products, in rows of `stride` numbers that are padded to whole vectors.
struct Accumulators {
  float* first[2];
  i64 stride;
  const float* side_gemm;  // those of the side products, which lie `side_gemm_size` apart
  i64 side_gemm_stride, side_gemm_size;
  const RowValues* of_rows;
};

// A side product. Its right factor is the tensor after its left one.
struct SideGemm {
  i64 left, depth, is_fp32, has_fp32_right;
};

using Finish = void(const Call&, const Block&, const Accumulators&);

// Rows of floats that a prologue makes int8 of. Strides count elements.
struct FloatRows {
  const void* first;
  i64 row_stride, column_stride, depth;
};

// Writes the integers of a block's `columns`, in rows of `stride` bytes that are padded to whole vectors.
using Quantise = void(const FloatRows&, const Block&, int8_t* to, i64 stride, RowValues*);

// These are the kinds of epilogue/kinds.py. An operand is a `MATRIX`.
enum class Reads {
  SCALAR, ROW, COLUMN, MATRIX, GROUPS, LABELS, SEED, LEFT, RIGHT, GATHER, ROW_ENDS, DEPTH_ENDS,
  WEIGHT_SCALE, WEIGHT_ZERO,
};
enum class Writes { STORE, COLSUM, ROWSUM, ROWMAX, ROWSUMEXP };
enum class Dtype { FLOAT32, BFLOAT16, FLOAT16, BOOL, INT8, INT32, INT64 };

constexpr i64 itemsize(Dtype dtype) {
  constexpr i64 SIZES[] = {4, 2, 2, 1, 1, 4, 8};
  return SIZES[int(dtype)];
}

struct InputType {
  Reads kind;
  Dtype dtype;
};

// An output is one of the `halves` that make up a result, of which most have only one.
struct OutputType {
  Writes kind;
  Dtype dtype;
  i64 result, half, halves;
};

struct fusepass::Epilogue {
  Finish* finish;
  i64 products, input_count, output_count;
  bool interleaved;
  const InputType* inputs;
  const OutputType* outputs;
  Quantise* quantise;  // if it has a prologue
};

// How a call is cut into tasks.
struct Blocking {
  i64 block_m, block_n, block_k;
  i64 subtile_n;  // how many of a block's columns are finished at a time
  i64 threads;
};

struct Plan : Sizes, Blocking {
  i64 products, inputs, tensors;
  i64 gather, row_ends, depth_ends;  // the number of that tensor, or 0 if there is none
  i64 scales[2], zeros[2];           // likewise, for each weight
  i64 side_gemm_count;
  const SideGemm* side_gemm;
  const Layout* layouts;
  const InputType* types;
  Finish* finish;
  Quantise* quantise;
  bool sums_columns, reduces_rows;
};

// Its tensors are the operands, the side inputs, and then one for each output.
struct Call {
  const Plan& plan;
  char* const* data;

  template <class T>
  INLINE T* row(i64 tensor, i64 index) const {
    return reinterpret_cast<T*>(data[tensor]) + index * plan.layouts[tensor].row_stride;
  }

  // Whatever the tensor holds, the group ends between its start and `size`.
  i64 end_of(i64 tensor, i64 group, i64 start, i64 size) const {
    i64 end = row<int32_t>(tensor, 0)[group * plan.layouts[tensor].column_stride];
    return end < start ? start : least(end, size);
  }
};

struct Linked {
  const Call* calls;
  i64 count, link;

  const Call* begin() const { return calls; }
  const Call* end() const { return calls + count; }
};

// Hands out the blocks, each once. No result depends on which thread takes which.
class Blocks {
 public:
  using Taken = Task;

  explicit Blocks(const Call& call) : call(call), plan(call.plan), across(parts(plan.n, plan.block_n)) {}

  bool take(Task& task) {
    i64 index = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
    task.column = index % across * plan.block_n;
    task.columns = least(plan.block_n, plan.n - task.column);
    task.first_depth = 0, task.depth = plan.k;
    return plan.row_ends ? in_groups(index / across, task) : in_batch(index / across, task);
  }

 private:
  bool in_batch(i64 index, Task& task) const {
    i64 down = parts(plan.m, plan.block_m);
    task.matrix = index / down, task.top = index % down * plan.block_m;
    task.row = task.matrix * plan.m + task.top, task.rows = least(plan.block_m, plan.m - task.top);
    if (task.matrix >= plan.batch) return false;
    for (i64 group = 0, end = 0; plan.depth_ends && group <= task.matrix; group++) {
      task.first_depth = end, end = call.end_of(plan.depth_ends, group, end, plan.k);
      task.depth = end - task.first_depth;
    }
    return true;
  }

  // The rows after the last group are one more, with nothing to sum.
  bool in_groups(i64 index, Task& task) const {
    for (i64 group = 0, start = 0, end; group <= plan.groups; group++, start = end) {
      end = group < plan.groups ? call.end_of(plan.row_ends, group, start, plan.m) : plan.m;
      i64 down = parts(end - start, plan.block_m);
      if (index < down) {
        task.row = task.top = start + index * plan.block_m, task.rows = least(plan.block_m, end - task.row);
        task.matrix = group < plan.groups ? group : 0, task.depth = group < plan.groups ? plan.k : 0;
        return true;
      }
      index -= down;
    }
    return false;
  }

  const Call& call;
  const Plan& plan;
  const i64 across;
  alignas(64) i64 taken = 0;
};

// Rounding and the flushing of subnormals. `set_flush_denormal` changes these for the calling thread alone.
struct FloatMode {
#ifdef __aarch64__
  static INLINE uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static INLINE void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static INLINE uint32_t get() { return __builtin_ia32_stmxcsr(); }
  static INLINE void set(uint32_t mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#endif
};

// Calls `work` on each thread, in the caller's mode. Returns whether torch could start them.
template <class Work>
bool on_threads(const fusepass::Threads& torch, i64 threads, Work work) {
  if (threads == 1) return work(), true;
  auto run = [&, callers = FloatMode::get()] {
    auto own = FloatMode::get();
    FloatMode::set(callers);
    work();
    FloatMode::set(own);
  };
  auto start = [](i64, i64, void* context) { (*static_cast<decltype(run)*>(context))(); };
  return torch.parallel_for(0, threads, 1, start, &run) == 0;
}
