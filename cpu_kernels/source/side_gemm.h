// The side products of an epilogue, such as an adapter's. Those of a subtile are ready just before it is finished.
#pragma once

#include "operands.h"
#include "scratch.h"
#include "vector_unit.h"

class SideProducts {
 public:
  explicit SideProducts(const Call& call)
      : call(call), plan(call.plan), width(round_up(plan.subtile_n, LANES)),
        size(round_up(plan.block_m, VectorUnit::LINES) * width) {}

  Scratch::Part memory() {
    i64 count = plan.side_gemm_count;
    return {&sums, count ? count * size + Product::room_for(plan.block_m, width, CHUNK) : 0};
  }

  void multiply(const Block& subtile) {
    for (i64 p = 0; p < plan.side_gemm_count; p++) {
      const SideGemm& product = plan.side_gemm[p];
      product.is_fp32 ? multiply<float>(product, subtile, sums + p * size)
                      : multiply<Element>(product, subtile, sums + p * size);
    }
  }

  // Those of the main products, with these for the subtile's rows from `top` on.
  Accumulators beside(float* first, i64 second, i64 stride, i64 top) const {
    return {{first, first + second}, stride, plan.side_gemm_count ? sums + top * width : nullptr, width, size};
  }

 private:
  using Product = SmallProduct<VectorUnit>;

  template <class T>
  void multiply(const SideGemm& product, const Block& subtile, float* to) {
    Matrix<T> left = matrix_of<T>(call, product.left), right = matrix_of<T>(call, product.left + 1);
    for (i64 k = 0; k == 0 || k < product.depth; k += CHUNK)
      Product::run(left.from(subtile.row, k), right.from(k, subtile.column), subtile.rows, subtile.columns,
                   least(CHUNK, product.depth - k), to, width, k > 0, sums + plan.side_gemm_count * size);
  }

  const Call& call;
  const Plan& plan;
  const i64 width, size;  // of one product's sums
  float* sums;            // those of each product, and then the room for its factors
};
