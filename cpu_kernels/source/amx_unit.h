// Multiplies a row panel of bf16 on AMX.
#pragma once

#include "amx_instructions.h"
#include "pair_unit.h"

struct AmxUnit : PairUnit {
  static constexpr Costs COSTS = {2 * SUMMED_ROWS, 32, 768, 2, 100, 50, 100, 8};

  AmxUnit() { amx::acquire(); }
  ~AmxUnit() { amx::release(); }

  void multiply(const Call& call, const RowPanel& row_panel) {
    Lookahead lookahead = what_follows(call, row_panel);
    i64 tiles = parts(row_panel.block.columns, COLUMNS) * call.plan.products;
    lookahead.spread_over(tiles * parts(row_panel.pass.depth, pairs::DEPTH));
    for (i64 j = 0; j < row_panel.block.columns; j += COLUMNS)
      for (i64 p = 0; p < call.plan.products; p++) multiply_tile(row_panel, p * row_panel.width + j, lookahead);
  }

 private:
  // Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weight.
  INLINE static void multiply_tile(const RowPanel& row_panel, i64 at, Lookahead& lookahead) {
    using namespace amx;
    using pairs::LINES, pairs::SIZE;
    i64 stride = row_panel.stride, lower = LINES * stride, size = column_size(row_panel.pass.depth);
    const float *earlier = row_panel.earlier + at, *rows = row_panel.rows, *panel = row_panel.packed + at * size;
    if (row_panel.pass.is_first) {
      zero<0>(), zero<1>(), zero<2>(), zero<3>();
    } else {
      amx::load<0>(earlier, stride), amx::load<1>(earlier + LANES, stride);
      amx::load<2>(earlier + lower, stride), amx::load<3>(earlier + lower + LANES, stride);
    }
    for (i64 k = 0; k < ROWS * size; k += 2 * SIZE) {
      amx::load<4>(rows + k, LANES), load_once<6>(panel + k, LANES), add_product<0, 4, 6>();
      load_once<7>(panel + k + SIZE, LANES), add_product<1, 4, 7>();
      amx::load<5>(rows + k + SIZE, LANES), add_product<2, 5, 6>(), add_product<3, 5, 7>();
      lookahead.step();
    }
    float* sums = row_panel.sums + at;
    amx::store<0>(sums, stride), amx::store<1>(sums + LANES, stride);
    amx::store<2>(sums + lower, stride), amx::store<3>(sums + lower + LANES, stride);
  }
};
