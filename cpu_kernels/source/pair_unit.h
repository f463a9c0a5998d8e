// What the units that multiply pairs of bf16 share. Their sums are fp32, so any epilogue can follow.
// They count subnormal numbers as zero, as PyTorch's product does on the same CPU.
#pragma once

#include "blocking.h"
#include "lookahead.h"
#include "pairs.h"
#include "row_panel.h"

struct PairUnit {
  // The padding keeps the rows of the sums out of each other's cache sets.
  static constexpr i64 ROWS = 2 * pairs::LINES, COLUMNS = 2 * LANES, PADDING = 16;

  // The floats that one copied row takes, and one packed column.
  static i64 row_size(i64 depth) { return round_up(depth, pairs::DEPTH) / 2; }
  static i64 column_size(i64 depth) { return row_size(depth); }

  void pack_weight(Matrix<Element> weight, i64 depth, i64 columns, float* to) {
    pairs::pack<true>({{weight.first, weight.column_stride, weight.row_stride}, nullptr}, columns, depth, to);
  }

  void pack_rows(Rows a, i64 count, i64 depth, float* to) { pairs::pack<false>(a, count, depth, to); }

 protected:
  // What the epilogue and the next row panel will read and write.
  static Lookahead what_follows(const Call& call, const RowPanel& row_panel) {
    Lookahead found;
    const Pass& pass = row_panel.pass;
    const Matrix<Element>& a = row_panel.source.matrix;
    if (pass.is_last)
      for_each_stream(call, row_panel.block, [&](const char* first, i64 row_bytes, i64 bytes) {
        found.add(first, row_panel.block.rows, row_bytes, row_panel.block.columns * bytes);
      });
    i64 next = least(ROWS, row_panel.source_rows - ROWS), size = ROWS * row_size(pass.depth);
    if (next <= 0) return found;
    if (!pass.copies_rows) found.add(row_panel.rows + size, 1, 0, size * sizeof(float));
    else if (row_panel.source.index) return found;
    else if (a.column_stride == 1) found.add(a.at(ROWS, 0), next, a.row_stride * 2, pass.depth * 2);
    else if (a.row_stride == 1) found.add(a.at(TRANSPOSED_ROWS, 0), pass.depth, a.column_stride * 2, ROWS * 2);
    if (!(pass.is_first && pass.is_last))
      found.add(row_panel.earlier + ROWS * row_panel.stride, 1, 0, ROWS * row_panel.stride * sizeof(float));
    return found;
  }
};
