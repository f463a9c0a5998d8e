// Multiplies a row panel of bf16 with AVX-512's dot product of pairs, which on AMD's CPUs is twice as fast as fp32.
#pragma once

#include "pair_unit.h"

#ifndef EMULATED_BF16  // tests define their own, for a CPU without it
INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

struct DotUnit : PairUnit {
  static constexpr Costs COSTS = {2 * SUMMED_ROWS, 32, 768, 2, 16, 8, 24, 8};

  void multiply(const Call& call, const RowPanel& row_panel) {
    Lookahead lookahead = what_follows(call, row_panel);
    i64 tiles = parts(row_panel.block.rows, HEIGHT) * parts(row_panel.block.columns, COLUMNS) * call.plan.products;
    lookahead.spread_over(tiles * parts(row_panel.pass.depth, pairs::DEPTH));
    for (i64 top = 0; top < row_panel.block.rows; top += HEIGHT)
      for (i64 j = 0; j < row_panel.block.columns; j += COLUMNS)
        for (i64 at = j; at < call.plan.products * row_panel.width; at += row_panel.width) {
          if (row_panel.block.columns - j <= LANES) multiply_tile<1>(row_panel, top, at, lookahead);
          else multiply_tile<2>(row_panel, top, at, lookahead);
        }
  }

 private:
  static constexpr i64 HEIGHT = 8;  // of a tile of sums

  // Each block of the depth is summed from zero, as in panels.h.
  template <int vectors>
  NEVER_INLINE static void multiply_tile(const RowPanel& row_panel, i64 top, i64 at, Lookahead& lookahead) {
    i64 size = column_size(row_panel.pass.depth), stride = row_panel.stride;
    const float *rows = row_panel.rows + top * LANES, *panel = row_panel.packed + at * size;
    Vector sums[HEIGHT][vectors] = {};
    for (const float* end = panel + COLUMNS * size; panel < end; rows += 2 * pairs::SIZE, panel += 2 * pairs::SIZE) {
      UNROLL for (int k = 0; k < pairs::LINES; k++) {
        Vector weights[vectors];
        UNROLL for (int v = 0; v < vectors; v++) weights[v] = load(panel + v * pairs::SIZE + k * LANES);
        UNROLL for (int i = 0; i < HEIGHT; i++) {
          Vector x = Vector(Bits{} | read<uint32_t>(rows + i * LANES + k));  // as a float, a pair could be a NaN
          UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = add_pairs(sums[i][v], x, weights[v]);
        }
      }
      lookahead.step();
    }
    const float* earlier = row_panel.pass.is_first ? nullptr : row_panel.earlier + top * stride + at;
    float* to = row_panel.sums + top * stride + at;
    UNROLL for (int i = 0; i < HEIGHT; i++)
      UNROLL for (int v = 0; v < vectors; v++) {
        i64 place = i * stride + v * LANES;
        store(to + place, earlier ? sums[i][v] + load(earlier + place) : sums[i][v]);
      }
  }
};
