// The further products of an epilogue, such as an adapter's. Those of a piece are ready just before it is finished.
#pragma once

#include "panels.h"

class FurtherProducts {
 public:
  explicit FurtherProducts(const Call& call)
      : call(call), plan(call.plan), width(round_up(plan.piece_columns, TILE_COLUMNS)),
        size(round_up(plan.block_rows, TILE_ROWS) * width) {}

  Scratch::Part memory() {
    i64 deepest = 0;
    for (i64 p = 0; p < plan.further_count; p++) deepest += plan.further[p].depth;
    i64 count = TILE_ROWS * ROW_STRIDE + plan.further_count * size + least(deepest, DEEPEST_BLOCK) * width;
    return {&rows, plan.further_count ? count : 0};
  }

  void multiply(const Block& piece) {
    for (i64 p = 0; p < plan.further_count; p++)
      plan.further[p].is_fp32 ? multiply<float>(plan.further[p], piece, sums(p))
                              : multiply<Element>(plan.further[p], piece, sums(p));
  }

  // For the rows of the piece from `top` on.
  Sums beside(Sums own, i64 top) const {
    if (plan.further_count) own.further = sums(0) + top * width, own.further_stride = width, own.further_size = size;
    return own;
  }

 private:
  float* sums(i64 product) const { return rows + TILE_ROWS * ROW_STRIDE + product * size; }

  template <class T>
  void multiply(const Further& product, const Block& piece, float* to) {
    Matrix<T> left = matrix_of<T>(call, product.left).from(piece.row, 0);
    Matrix<T> right = matrix_of<T>(call, product.left + 1).from(0, piece.column);
    float* packed = sums(plan.further_count);
    for (i64 start = 0; start == 0 || start < product.depth; start += DEEPEST_BLOCK) {
      i64 depth = least(DEEPEST_BLOCK, product.depth - start);
      pack(right.from(start, 0), depth, piece.columns, packed);
      for (i64 top = 0; top < piece.rows; top += TILE_ROWS) {
        i64 count = least(TILE_ROWS, piece.rows - top);
        copy_rows(left.from(top, start), count, depth, rows, ROW_STRIDE);
        pad_rows(rows, count, depth);
        for (i64 j = 0; j < piece.columns; j += TILE_COLUMNS) {
          float* tile = to + top * width + j;
          Upcoming upcoming = {left.at(top + TILE_ROWS + j / TILE_COLUMNS % TILE_ROWS, start), sizeof(T)};
          multiply_columns(piece.columns - j, rows, packed + j * depth, depth, start ? tile : nullptr, tile, width,
                           upcoming);
        }
      }
    }
  }

  const Call& call;
  const Plan& plan;
  const i64 width, size;  // of one product's sums
  float* rows;            // then come the sums of each product, and the packed right factor
};
