// What Python hands to a kernel, and how its blocks are shared among torch's threads. call.py mirrors the structs.
#pragma once

#include "vector.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Strides count elements.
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

// Sums of products, in rows of `stride` numbers that are padded to whole vectors.
struct Sums {
  float* first[2];
  i64 stride;
};

using Finish = void(const Call&, const Block&, const Sums&);
using Worker = void(i64 begin, i64 end, void* context);

// The same for every call with these shapes and strides.
struct Plan {
  i64 batch, height, columns, depth, products, method;
  i64 block_rows, block_columns, block_depth;
  i64 piece_columns;  // how many of a block's are finished at a time
  i64 threads, tensors;
  const Layout* layouts;
  Finish* finish;
  int32_t (*parallel_for)(i64 begin, i64 end, i64 grain, Worker*, void* context);
};

// Its tensors are the operands, the side inputs, and then one for each output.
struct Call {
  const Plan& plan;
  char* const* data;

  template <class T>
  INLINE T* row(i64 tensor, i64 index) const {
    return reinterpret_cast<T*>(data[tensor]) + index * plan.layouts[tensor].row_stride;
  }
};

// Hands out the blocks, each once. No result depends on which thread takes which.
class Blocks {
 public:
  explicit Blocks(const Plan& plan)
      : plan(plan), down(parts(plan.height, plan.block_rows)), across(parts(plan.columns, plan.block_columns)) {}

  bool take(Block& block) {
    i64 index = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
    i64 matrix = index / across / down, top = index / across % down * plan.block_rows;
    i64 left = index % across * plan.block_columns;
    block = {matrix * plan.height + top, least(plan.block_rows, plan.height - top), left,
             least(plan.block_columns, plan.columns - left)};
    return matrix < plan.batch;
  }

 private:
  const Plan& plan;
  const i64 down, across;
  alignas(64) i64 taken = 0;
};

// Calls `work(blocks)` on each thread. Returns whether torch could start them.
template <class Work>
bool on_threads(const Plan& plan, Work work) {
  Blocks blocks(plan);
  auto run = [&] { work(blocks); };
  Worker* worker = [](i64, i64, void* context) { (*static_cast<decltype(run)*>(context))(); };
  return plan.parallel_for(0, plan.threads, 1, worker, &run) == 0;
}
