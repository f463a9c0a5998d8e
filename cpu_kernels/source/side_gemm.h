// The side products of an epilogue, such as an adapter's. Those of a subtile are ready just before it is finished.
#pragma once

#include "operands.h"
#include "scratch.h"
#include "vector_unit.h"

// `Main` also multiplies those that are in 16 bits, if it can.
template <class Main>
class SideProducts {
  using Unit = std::conditional_t<Main::IS_INTEGER, VectorUnit, Main>;
  using WideRight = std::conditional_t<std::is_same_v<Weight, Narrowed>, Narrowed, Element>;

 public:
  explicit SideProducts(const Call& call)
      : call(call), plan(call.plan), width(round_up(plan.subtile_n, LANES)),
        size((plan.block_m + most(Unit::LINES, VectorUnit::LINES)) * width) {}

  Scratch::Part memory() {
    i64 count = plan.side_gemm_count;
    i64 room = most(SmallProduct<Unit>::room_for(plan.block_m, width, CHUNK * Unit::PER_WORD),
                    SmallProduct<VectorUnit>::room_for(plan.block_m, width, CHUNK));
    return {&sums, count ? count * size + room : 0};
  }

  void multiply(const Block& subtile) {
    for (i64 p = 0; p < plan.side_gemm_count; p++) {
      const SideGemm& product = plan.side_gemm[p];
      if (product.is_fp32) multiply<VectorUnit, float, float>(product, subtile, sums + p * size);
      else if (product.has_fp32_right) multiply<Unit, Element, WideRight>(product, subtile, sums + p * size);
      else multiply<Unit, Element, Element>(product, subtile, sums + p * size);
    }
  }

  // Those of the main products, with these for the subtile's rows from `top` on.
  Accumulators beside(float* first, i64 second, i64 stride, i64 top, const RowValues* of_rows) const {
    return {{first, first + second}, stride, plan.side_gemm_count ? sums + top * width : nullptr, width, size, of_rows};
  }

 private:
  template <class On, class Factor, class Right>
  void multiply(const SideGemm& product, const Block& subtile, float* to) {
    Matrix<Factor> left = matrix_of<Factor>(call, product.left);
    Matrix<Right> right = matrix_of<Right>(call, product.left + 1);
    for (i64 k = 0, step = CHUNK * On::PER_WORD; k == 0 || k < product.depth; k += step)
      SmallProduct<On>::run(left.from(subtile.row, k), right.from(k, subtile.column), subtile.rows, subtile.columns,
                            least(step, product.depth - k), to, width, k > 0, sums + plan.side_gemm_count * size);
  }

  const Call& call;
  const Plan& plan;
  const i64 width, size;  // of one product's sums
  float* sums;            // those of each product, and then the room for its factors
};
