// The product of many rows. A block of the weight is packed so that it stays in L2, a row panel of rows at a time is
// copied, and a tile of sums stays in registers. Each row panel of sums is finished while it is still in the cache.
#pragma once

#include "side_gemm.h"
#include "row_panel.h"

// `Unit` does the arithmetic, and lays out the copies as it needs them.
template <class Unit>
class Tiles {
 public:
  Tiles(const Call& call, Scratch& scratch)
      : call(call), plan(call.plan), width(round_up(plan.subtile_n, Unit::COLUMNS)),
        stride(plan.products * width + Unit::PADDING), height(round_up(plan.block_m, Unit::ROWS)),
        keeps_rows(plan.block_n > plan.subtile_n), side_gemm(call) {
    i64 waiting_subtiles = plan.k > plan.block_k ? parts(plan.block_n, plan.subtile_n) : 0;
    scratch.lay_out({{&packed, Unit::column_size(plan.block_k) * stride},
                     {&rows, (keeps_rows ? height : TRANSPOSED_ROWS) * Unit::row_size(plan.block_k)},
                     {&sums, Unit::ROWS * stride},
                     {&waiting, waiting_subtiles * height * stride},
                     side_gemm.memory()});
  }

  void run(const Task& block) {
    Operands operands(call, block);
    // An empty group has no depth, and takes one pass that sums nothing.
    for (i64 start = 0; start == 0 || start < block.depth; start += plan.block_k) {
      i64 depth = least(plan.block_k, block.depth - start);
      for (i64 left = 0; left < block.columns; left += plan.subtile_n) {
        Block subtile = {block.row, block.rows, block.column + left, least(plan.subtile_n, block.columns - left)};
        Pass pass = {depth, start == 0, start + depth == block.depth, left == 0};
        if (pass.is_last) side_gemm.multiply(subtile);
        for (i64 p = 0; p < plan.products; p++)
          unit.pack_weight(operands.weights[p].from(start, left), depth, subtile.columns,
                           packed + p * width * Unit::column_size(depth));
        through_rows(operands.a.from(0, start), subtile, pass, waiting + left / plan.subtile_n * height * stride);
      }
    }
  }

 private:
  static_assert(TRANSPOSED_ROWS % Unit::ROWS == 0);

  // `kept` holds the sums of the earlier passes.
  void through_rows(Rows a, const Block& subtile, Pass pass, float* kept) {
    i64 group = a.matrix.is_transposed() ? TRANSPOSED_ROWS : Unit::ROWS;
    for (i64 top = 0; top < subtile.rows; top += Unit::ROWS, kept += Unit::ROWS * stride) {
      float* copied = rows + (keeps_rows ? top : top % group) * Unit::row_size(pass.depth);
      Rows rest = a.from(top, 0);
      if (pass.copies_rows && top % group == 0) unit.pack_rows(rest, least(group, subtile.rows - top), pass.depth, copied);
      Block block = {subtile.row + top, least(Unit::ROWS, subtile.rows - top), subtile.column, subtile.columns};
      unit.multiply(call, {block, pass, rest, subtile.rows - top, copied, packed, kept, pass.is_last ? sums : kept, width,
                           stride});
      if (pass.is_last) plan.finish(call, block, side_gemm.beside(Accumulators{{sums, sums + width}, stride}, top));
    }
  }

  const Call& call;
  const Plan& plan;
  const i64 width, stride;  // of one product's sums, and of both side by side
  const i64 height;
  const bool keeps_rows;  // for the block's later subtiles
  SideProducts side_gemm;
  Unit unit;
  float *packed, *rows, *sums, *waiting;
};
