// The product of many rows. A block of the weight is packed so that it stays in L2, a few rows at a time are
// copied into L1, and a tile of sums stays in registers. Each strip of tiles is finished while it is still in L1.
#pragma once

#include "further.h"

class Tiles {
 public:
  Tiles(const Call& call, Scratch& scratch)
      : call(call), plan(call.plan), width(round_up(plan.piece_columns, TILE_COLUMNS)), stride(plan.products * width),
        height(round_up(plan.block_rows, TILE_ROWS)), keeps_rows(plan.block_columns > plan.piece_columns),
        further(call) {
    i64 waiting_pieces = plan.depth > plan.block_depth ? parts(plan.block_columns, plan.piece_columns) : 0;
    scratch.lay_out({{&packed, plan.block_depth * stride},
                     {&rows, (keeps_rows ? height : TRANSPOSED_ROWS) * ROW_STRIDE},
                     {&strip, TILE_ROWS * stride},
                     {&waiting, waiting_pieces * height * stride},
                     further.memory()});
  }

  void run(const Task& block) {
    Operands operands(call, block);
    // An empty group has no depth, and takes one pass that sums nothing.
    for (i64 start = 0; start == 0 || start < block.depth; start += plan.block_depth) {
      i64 depth = least(plan.block_depth, block.depth - start);
      for (i64 left = 0; left < block.columns; left += plan.piece_columns) {
        Block piece = {block.row, block.rows, block.column + left, least(plan.piece_columns, block.columns - left)};
        Pass pass = {depth, start == 0, start + depth == block.depth, left == 0};
        if (pass.is_last) further.multiply(piece);
        for (i64 p = 0; p < plan.products; p++)
          pack(operands.weights[p].from(start, left), depth, piece.columns, packed + p * width * depth);
        through_rows(operands.a.from(0, start), piece, pass, waiting + left / plan.piece_columns * height * stride);
      }
    }
  }

 private:
  struct Pass {
    i64 depth;
    bool is_first, is_last, copies_rows;
  };

  // `kept` holds the sums of the earlier passes.
  void through_rows(Rows a, const Block& piece, Pass pass, float* kept) {
    i64 group = a.matrix.is_transposed() ? TRANSPOSED_ROWS : TILE_ROWS;
    for (i64 top = 0; top < piece.rows; top += TILE_ROWS, kept += TILE_ROWS * stride) {
      float* copied = rows + (keeps_rows ? top : top % group) * ROW_STRIDE;
      if (pass.copies_rows && top % group == 0) {
        i64 count = least(group, piece.rows - top);
        a.from(top, 0).copy_to(copied, ROW_STRIDE, count, pass.depth);
        pad_rows(copied, count, pass.depth);
      }
      Block finished = {piece.row + top, least(TILE_ROWS, piece.rows - top), piece.column, piece.columns};
      for (i64 j = 0, tile = 0; j < piece.columns; j += TILE_COLUMNS) {
        if (pass.is_last) prefetch_streams(finished, j);
        for (i64 at = j; at < stride; at += width, tile++) {
          for (i64 i = 0; i < TILE_ROWS && !(pass.is_first && pass.is_last); i++)
            prefetch(kept + i * stride + at, TILE_COLUMNS * sizeof(float));
          // Each tile fetches one of the next strip's rows.
          i64 next = TILE_ROWS + least(tile, TILE_ROWS - 1);
          Upcoming upcoming = {copied + next * ROW_STRIDE, sizeof(float)};
          if (pass.copies_rows && a.matrix.column_stride == 1)
            upcoming = {a.at(least(top + next, piece.rows - 1)), sizeof(Element)};
          multiply_columns(piece.columns - j, copied, packed + at * pass.depth, pass.depth,
                           pass.is_first ? nullptr : kept + at, (pass.is_last ? strip : kept) + at, stride, upcoming);
        }
      }
      if (pass.is_last) plan.finish(call, finished, further.beside(Sums{{strip, strip + width}, stride}, top));
    }
  }

  INLINE void prefetch_streams(const Block& block, i64 column) const {
    for (i64 tensor = 1 + plan.products; tensor < plan.tensors; tensor++) {
      const Layout& layout = plan.layouts[tensor];
      if (!layout.streamed_bytes) continue;
      const char* first =
          call.data[tensor] + (block.row * layout.row_stride + block.column + column) * layout.streamed_bytes;
      for (i64 i = 0; i < TILE_ROWS; i++)
        prefetch(first + i * layout.row_stride * layout.streamed_bytes, TILE_COLUMNS * layout.streamed_bytes);
    }
  }

  const Call& call;
  const Plan& plan;
  const i64 width, stride;  // of one product's sums, and of both side by side
  const i64 height;
  const bool keeps_rows;  // for the block's later pieces
  FurtherProducts further;
  float *packed, *rows, *strip, *waiting;
};
