// The product of a few rows. They would leave most of a strip empty, so here vectors run along the weight.
#pragma once

#include "side_gemm.h"

// Together with one vector of each weight and one of a row, these sums fill the registers.
constexpr int DOT_ROWS = 4, DOT_COLUMNS = LANES == 8 ? 3 : 6;

// For a weight whose columns are contiguous, as a Linear's are going forward. It takes columns that lie `apart`,
// so that over successive calls each is one unbroken stream through memory.
template <int height, int width>
NEVER_INLINE void add_dots(const float* rows, i64 row_stride, Matrix<Weight> weight, i64 depth, i64 columns,
                           i64 apart, float* to, i64 stride) {
  const Weight* first[width];  // past the edge, the last column is read again
  UNROLL for (int j = 0; j < width; j++) first[j] = weight.at(0, least(j * apart, columns - 1));
  i64 whole = depth - depth % LANES, ahead = parts(2048, depth * sizeof(Weight)) * weight.column_stride;
  Vector sums[height][width], weights[width];
  // The ragged end comes first, while no sum is in a register yet.
  UNROLL for (int j = 0; j < width; j++)
    weights[j] = whole < depth ? load_some(first[j] + whole, 1, depth - whole) : Vector{};
  UNROLL for (int i = 0; i < height; i++) {
    Vector x = whole < depth ? load(rows + i * row_stride + whole) : Vector{};
    UNROLL for (int j = 0; j < width; j++) sums[i][j] = x * weights[j];
  }
  auto add = [&](i64 k) ALWAYS_INLINE {
    UNROLL for (int j = 0; j < width; j++) weights[j] = load(first[j] + k);
    UNROLL for (int i = 0; i < height; i++) {
      Vector x = load(rows + i * row_stride + k);
      UNROLL for (int j = 0; j < width; j++) sums[i][j] = accumulate(sums[i][j], x, weights[j]);
    }
  };
  constexpr int line = 64 / sizeof(Weight);
  i64 k = 0;
  for (; k + line <= whole; k += line) {
    if constexpr (LANES < 16)  // a Zen 5 follows these streams better by itself
      UNROLL for (int j = 0; j < width; j++) prefetch(first[j] + k + ahead, 1);
    UNROLL for (int at = 0; at < line; at += LANES) add(k + at);
  }
  for (; k < whole; k += LANES) add(k);
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int j = 0; j < width; j++)
      if (j * apart < columns) to[i * stride + j * apart] += sum_of_lanes(sums[i][j]);
}

template <int height = DOT_ROWS, class... Arguments>
INLINE void add_dots_of(i64 rows, Arguments... arguments) {
  if constexpr (height > 1)
    if (rows < height) return add_dots_of<height - 1>(rows, arguments...);
  add_dots<height, DOT_COLUMNS>(arguments...);
}

// For a weight whose rows are contiguous. Adds `count` of them, each times one number of every row.
template <int count>
void add_multiples(const float* rows, i64 row_stride, i64 height, Matrix<Weight> weight, i64 columns, float* to,
                   i64 stride) {
  auto add = [&](i64 j, auto read) ALWAYS_INLINE {
    Vector weights[count];
    UNROLL for (int k = 0; k < count; k++) weights[k] = read(weight.first + k * weight.row_stride + j);
    for (i64 i = 0; i < height; i++) {
      Vector sum = all(rows[i * row_stride]) * weights[0];
      UNROLL for (int k = 1; k < count; k++) sum = fma(all(rows[i * row_stride + k]), weights[k], sum);
      store(to + i * stride + j, load(to + i * stride + j) + sum);
    }
  };
  i64 j = 0;
  for (; j + LANES <= columns; j += LANES)
    add(j, [&](const Weight* from) ALWAYS_INLINE {
      if (j % (64 / sizeof(Weight)) == 0) prefetch(from + count * weight.row_stride, 1);
      return load(from);
    });
  if (j < columns) add(j, [&](const Weight* from) { return load_some(from, 1, columns - j); });
}

class FewRows {
 public:
  FewRows(const Call& call, Scratch& scratch)
      : call(call), plan(call.plan), row_stride(VectorUnit::line_size(plan.block_k)),
        width(round_up(plan.block_n, LANES)), stride(plan.products * width), side_gemm(call) {
    i64 size = plan.block_m * stride;
    scratch.lay_out(
        {{&rows, round_up(plan.block_m, LANES) * row_stride}, {&sums, size}, {&later, size}, side_gemm.memory()});
  }

  void run(const Task& block) {
    Operands operands(call, block);
    i64 size = block.rows * stride;
    __builtin_memset(sums, 0, size * sizeof(float));
    for (i64 start = 0; start < block.depth; start += plan.block_k) {
      i64 depth = least(plan.block_k, block.depth - start);
      row_stride = VectorUnit::line_size(depth);
      if (block.row != copied.row || start != copied.start)
        VectorUnit::copy_lines(operands.a.from(0, start), block.rows, depth, rows);
      copied = {block.row, start};
      // Each block of the depth is summed from zero. That lessens the error of a long sum.
      float* to = start ? later : sums;
      if (start) __builtin_memset(later, 0, size * sizeof(float));
      for (i64 p = 0; p < plan.products; p++) add(operands.weights[p].from(start, 0), block, depth, to + p * width);
      for (i64 at = 0; start && at < size; at += LANES) store(sums + at, load(sums + at) + load(later + at));
    }
    side_gemm.multiply(block);
    plan.finish(call, block, side_gemm.beside(sums, width, stride, 0));
  }

 private:
  void add(Matrix<Weight> weight, const Block& block, i64 depth, float* to) {
    if (weight.row_stride == 1) {
      i64 apart = parts(block.columns, DOT_COLUMNS);
      for (i64 j = 0; j < apart; j++)
        for (i64 i = 0; i < block.rows; i += DOT_ROWS)
          add_dots_of(block.rows - i, rows + i * row_stride, row_stride, weight.from(0, j), depth, block.columns - j,
                      apart, to + i * stride + j, stride);
      return;
    }
    i64 k = 0;
    for (; k + 8 <= depth; k += 8)
      add_multiples<8>(rows + k, row_stride, block.rows, weight.from(k, 0), block.columns, to, stride);
    for (; k < depth; k++)
      add_multiples<1>(rows + k, row_stride, block.rows, weight.from(k, 0), block.columns, to, stride);
  }

  const Call& call;
  const Plan& plan;
  i64 row_stride;
  const i64 width, stride;
  SideProducts<VectorUnit> side_gemm;
  float *rows, *sums, *later;
  struct {
    i64 row, start;
  } copied = {-1, 0};  // what `rows` holds, which the next block mostly needs too
};
