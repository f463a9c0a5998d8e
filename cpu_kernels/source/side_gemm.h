// The side products of an epilogue, such as an adapter's. Those of a subtile are ready just before it is finished.
#pragma once

#include "panels.h"

class SideProducts {
 public:
  explicit SideProducts(const Call& call)
      : call(call), plan(call.plan), width(round_up(plan.subtile_n, TILE_COLUMNS)),
        size(round_up(plan.block_m, TILE_ROWS) * width) {}

  Scratch::Part memory() {
    i64 deepest = 0;
    for (i64 p = 0; p < plan.side_gemm_count; p++) deepest += plan.side_gemm[p].depth;
    i64 count = TILE_ROWS * ROW_STRIDE + plan.side_gemm_count * size + least(deepest, DEEPEST_BLOCK) * width;
    return {&rows, plan.side_gemm_count ? count : 0};
  }

  void multiply(const Block& subtile) {
    for (i64 p = 0; p < plan.side_gemm_count; p++)
      plan.side_gemm[p].is_fp32 ? multiply<float>(plan.side_gemm[p], subtile, sums(p))
                              : multiply<Element>(plan.side_gemm[p], subtile, sums(p));
  }

  // For the rows of the subtile from `top` on.
  Accumulators beside(Accumulators own, i64 top) const {
    if (plan.side_gemm_count) own.side_gemm = sums(0) + top * width, own.side_gemm_stride = width, own.side_gemm_size = size;
    return own;
  }

 private:
  float* sums(i64 product) const { return rows + TILE_ROWS * ROW_STRIDE + product * size; }

  template <class T>
  void multiply(const SideGemm& product, const Block& subtile, float* to) {
    Matrix<T> left = matrix_of<T>(call, product.left).from(subtile.row, 0);
    Matrix<T> right = matrix_of<T>(call, product.left + 1).from(0, subtile.column);
    float* packed = sums(plan.side_gemm_count);
    for (i64 start = 0; start == 0 || start < product.depth; start += DEEPEST_BLOCK) {
      i64 depth = least(DEEPEST_BLOCK, product.depth - start);
      pack(right.from(start, 0), depth, subtile.columns, packed);
      for (i64 top = 0; top < subtile.rows; top += TILE_ROWS) {
        i64 count = least(TILE_ROWS, subtile.rows - top);
        copy_rows(left.from(top, start), count, depth, rows, ROW_STRIDE);
        pad_rows(rows, count, depth);
        for (i64 j = 0; j < subtile.columns; j += TILE_COLUMNS) {
          float* tile = to + top * width + j;
          Upcoming upcoming = {left.at(top + TILE_ROWS + j / TILE_COLUMNS % TILE_ROWS, start), sizeof(T)};
          multiply_columns(subtile.columns - j, rows, packed + j * depth, depth, start ? tile : nullptr, tile, width,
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
