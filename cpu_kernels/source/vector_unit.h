// Multiplies a row panel in fp32 vectors.
#pragma once

#include "blocking.h"
#include "panels.h"
#include "row_panel.h"

struct VectorUnit {
  static constexpr i64 ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, PADDING = 0;
  static constexpr Costs COSTS = {SUMMED_ROWS, 16, DEEPEST_BLOCK, 4, 12, 6, 20, 32};

  // The floats that one copied row takes, and one packed column.
  static i64 row_size(i64) { return ROW_STRIDE; }
  static i64 column_size(i64 depth) { return depth; }

  void pack_weight(Matrix<Element> weight, i64 depth, i64 columns, float* to) { pack(weight, depth, columns, to); }

  void pack_rows(Rows a, i64 count, i64 depth, float* to) {
    a.copy_to(to, ROW_STRIDE, count, depth);
    pad_rows(to, count, depth);
  }

  INLINE void multiply(const Call& call, const RowPanel& row_panel) {
    const Pass& pass = row_panel.pass;
    for (i64 j = 0, tile = 0; j < row_panel.block.columns; j += COLUMNS) {
      if (pass.is_last)
        for_each_stream(call, row_panel.block, [&](const char* first, i64 row_bytes, i64 bytes) ALWAYS_INLINE {
          for (i64 i = 0; i < ROWS; i++) prefetch(first + i * row_bytes + j * bytes, COLUMNS * bytes);
        });
      for (i64 at = j; at < row_panel.stride; at += row_panel.width, tile++) {
        for (i64 i = 0; i < ROWS && !(pass.is_first && pass.is_last); i++)
          prefetch(row_panel.earlier + i * row_panel.stride + at, COLUMNS * sizeof(float));
        multiply_columns(row_panel.block.columns - j, row_panel.rows, row_panel.packed + at * pass.depth, pass.depth,
                         pass.is_first ? nullptr : row_panel.earlier + at, row_panel.sums + at, row_panel.stride,
                         upcoming(row_panel, ROWS + least(tile, ROWS - 1)));
      }
    }
  }

 private:
  // Each tile fetches one of the next row panel's rows.
  INLINE static Upcoming upcoming(const RowPanel& row_panel, i64 row) {
    if (row_panel.pass.copies_rows && row_panel.source.matrix.column_stride == 1)
      return {row_panel.source.at(least(row, row_panel.source_rows - 1)), sizeof(Element)};
    return {row_panel.rows + row * ROW_STRIDE, sizeof(float)};
  }
};
