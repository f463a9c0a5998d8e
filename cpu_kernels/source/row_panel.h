// One step of tiles.h: a row panel of copied rows times a packed block of each weight.
#pragma once

#include "operands.h"

// A transposed operand is copied so many rows at a time that it is read in whole cache lines.
constexpr i64 TRANSPOSED_ROWS = 96;

// Over one block of the depth.
struct Pass {
  i64 depth;
  bool is_first, is_last, copies_rows;
};

struct RowPanel {
  Block block;
  Pass pass;
  Rows source;  // where its rows came from, and those of the later row panels will
  i64 source_rows;
  const float *rows, *packed;
  const float* earlier;  // the sums of the earlier passes
  float* sums;
  i64 width, stride;  // of one product's sums, and of both side by side
};

// Calls `visit(first, row_bytes, element_bytes)` for each tensor that the epilogue will go through.
template <class Visit>
INLINE void for_each_stream(const Call& call, const Block& block, Visit visit) {
  for (i64 tensor = 1 + call.plan.products; tensor < call.plan.tensors; tensor++) {
    i64 stride = call.plan.layouts[tensor].row_stride, bytes = call.plan.layouts[tensor].streamed_bytes;
    if (bytes) visit(call.data[tensor] + (block.row * stride + block.column) * bytes, stride * bytes, bytes);
  }
}
