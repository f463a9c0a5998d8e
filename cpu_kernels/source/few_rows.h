// The product of a few rows. They would leave most of a strip empty, so here vectors run along the weight.
#pragma once

#include "int8_operands.h"
#include "integers.h"
#include "side_gemm.h"

// So few rows wait for the weight, and gain little from a dot product of narrower words.
using DotFormat = std::conditional_t<Unit::IS_INTEGER, Shorts, Floats>;
using DotPacker = Packer<DotFormat>;

// Together with one vector of each weight and one of a row, these sums fill the registers.
constexpr int DOT_ROWS = 4, DOT_COLUMNS = LANES == 8 ? 3 : 6;

// For a weight whose columns are contiguous, as a Linear's are going forward. It takes columns that lie `apart`,
// so that over successive calls each is one unbroken stream through memory.
template <int height, int width, class T>
NEVER_INLINE void add_dots(const float* rows, i64 row_stride, Matrix<T> weight, i64 depth, i64 columns, i64 apart,
                           float* to, i64 stride) {
  constexpr int step = DotPacker::DEPTH, line = 64 / sizeof(T);
  const T* first[width];  // past the edge, the last column is read again
  UNROLL for (int j = 0; j < width; j++) first[j] = weight.at(0, least(j * apart, columns - 1));
  i64 whole = depth - depth % step, ahead = parts(2048, depth * sizeof(T)) * weight.column_stride;
  Vector sums[height][width], weights[width];
  auto of_row = [&](int i, uint64_t k) ALWAYS_INLINE { return load(rows + i * row_stride + k / DotFormat::PER_WORD); };
  // The ragged end comes first, while no sum is in a register yet.
  UNROLL for (int j = 0; j < width; j++)
    weights[j] = whole < depth ? DotPacker::along_some(first[j] + whole, depth - whole) : Vector{};
  UNROLL for (int i = 0; i < height; i++) {
    Vector x = whole < depth ? of_row(i, whole) : Vector{};
    UNROLL for (int j = 0; j < width; j++) sums[i][j] = DotFormat::add_product(Vector{}, x, weights[j]);
  }
  auto add = [&](i64 k) ALWAYS_INLINE {
    UNROLL for (int j = 0; j < width; j++) weights[j] = DotFormat::along(first[j] + k);
    UNROLL for (int i = 0; i < height; i++) {
      Vector x = of_row(i, k);
      UNROLL for (int j = 0; j < width; j++) sums[i][j] = DotFormat::add_product(sums[i][j], x, weights[j]);
    }
  };
  i64 k = 0;
  for (; k + line <= whole; k += line) {
    if constexpr (LANES < 16)  // a Zen 5 follows these streams better by itself
      UNROLL for (int j = 0; j < width; j++) prefetch(first[j] + k + ahead, 1);
    UNROLL for (int at = 0; at < line; at += step) add(k + at);
  }
  for (; k < whole; k += step) add(k);
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int j = 0; j < width; j++)
      if (j * apart < columns) DotFormat::add_lanes(to + i * stride + j * apart, sums[i][j]);
}

template <int height = DOT_ROWS, class... Arguments>
INLINE void add_dots_of(i64 rows, Arguments... arguments) {
  if constexpr (height > 1)
    if (rows < height) return add_dots_of<height - 1>(rows, arguments...);
  add_dots<height, DOT_COLUMNS>(arguments...);
}

// For a weight whose rows are contiguous. Adds `count` of them, each times one number of every row.
template <int count, class T>
void add_multiples(const float* rows, i64 row_stride, i64 height, Matrix<T> weight, i64 columns, float* to,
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
    add(j, [&](const T* from) ALWAYS_INLINE {
      if (j % (64 / sizeof(T)) == 0) prefetch(from + count * weight.row_stride, 1);
      return load(from);
    });
  if (j < columns) add(j, [&](const T* from) { return load_some(from, 1, columns - j); });
}

class FewRows {
 public:
  FewRows(const Call& call, Scratch& scratch)
      : call(call), plan(call.plan), row_stride(DotPacker::line_size(plan.block_k)),
        width(round_up(plan.block_n, LANES)), stride(plan.products * width), side_gemm(call),
        quantised(plan.block_m, plan.block_m, plan.block_k) {
    i64 size = plan.block_m * stride;
    scratch.lay_out({{&rows, round_up(plan.block_m, LANES) * row_stride},
                     {&sums, size},
                     {&later, size},
                     {&scaled, ScaledWeight<Unit>::room_for(MULTIPLES, most(plan.block_k, plan.block_n))},
                     side_gemm.memory(),
                     quantised.memory()});
  }

  void run(const Task& block) {
    Operands operands(call, block);
    i64 size = block.rows * stride;
    __builtin_memset(sums, 0, size * sizeof(float));
    for (i64 start = 0; start < block.depth; start += plan.block_k) {
      Block part = {start, least(plan.block_k, block.depth - start), block.column, block.columns};
      row_stride = DotPacker::line_size(part.rows);
      if (block.row != copied.row || start != copied.start)
        DotPacker::copy_lines(rows_of(operands.a, block, part), block.rows, part.rows, rows);
      copied = {block.row, start};
      // Each block of the depth is summed from zero. That lessens the error of a long sum.
      float* to = start ? later : sums;
      if (start) __builtin_memset(later, 0, size * sizeof(float));
      for (i64 p = 0; p < plan.products; p++) {
        if (plan.scales[p]) add_scaled(p, part, block.rows, to + p * width);
        else add(rows, block.rows, operands.weights[p].from(start, 0), part, to + p * width);
      }
      for (i64 at = 0; start && at < size; at += LANES)
        store(sums + at, DotFormat::add_sums(load(sums + at), load(later + at)));
    }
    for (i64 at = 0; Unit::IS_INTEGER && at < size; at += LANES)
      store(sums + at, DotFormat::as_floats(load(sums + at)));
    side_gemm.multiply(block);
    plan.finish(call, block, side_gemm.beside(sums, width, stride, 0, quantised.values(0)));
  }

 private:
  static constexpr i64 MULTIPLES = 8;  // the rows of a weight that are added at a time
  static_assert(DOT_COLUMNS <= MULTIPLES);

  template <class T>
  Matrix<T> rows_of(Matrix<T> a, const Block& block, const Block& part) {
    if constexpr (Unit::IS_INTEGER)
      if (plan.quantise)
        return quantised.read(plan, QuantisedRows::given_to(call), {block.row, block.rows, part.row, part.rows}, 0);
    return a.from(0, part.row);
  }

  // `part` is that of the weight, whose rows are places of the depth.
  template <class T>
  void add(const float* a, i64 height, Matrix<T> weight, const Block& part, float* to) {
    if (weight.row_stride == 1) {
      i64 apart = parts(part.columns, DOT_COLUMNS);
      for (i64 j = 0; j < apart; j++)
        for (i64 i = 0; i < height; i += DOT_ROWS)
          add_dots_of(height - i, a + i * row_stride, row_stride, weight.from(0, j), part.rows, part.columns - j, apart,
                      to + i * stride + j, stride);
    } else if constexpr (!Unit::IS_INTEGER) {
      i64 k = 0;
      for (; k + MULTIPLES <= part.rows; k += MULTIPLES)
        add_multiples<MULTIPLES>(a + k, row_stride, height, weight.from(k, 0), part.columns, to, stride);
      for (; k < part.rows; k++)
        add_multiples<1>(a + k, row_stride, height, weight.from(k, 0), part.columns, to, stride);
    }
  }

  // A few lines of the weight at a time, which stay in L1.
  template <class On = Unit>
  void add_scaled(i64 product, const Block& whole, i64 height, float* to) {
    if constexpr (MAY_HAVE_SCALES<On>) {
      bool by_columns = plan.layouts[1 + product].row_stride == 1;
      i64 down = by_columns ? whole.rows : MULTIPLES, across = by_columns ? DOT_COLUMNS : whole.columns;
      for (i64 k = 0; k < whole.rows; k += down)
        for (i64 j = 0; j < whole.columns; j += across) {
          Block part = {whole.row + k, least(down, whole.rows - k), whole.column + j, least(across, whole.columns - j)};
          add(rows + k, height, ScaledWeight<On>::read(call, product, part, scaled), part, to + j);
        }
    }
  }

  const Call& call;
  const Plan& plan;
  i64 row_stride;
  const i64 width, stride;
  SideProducts<VectorUnit> side_gemm;
  QuantisedRows quantised;
  float *rows, *sums, *later, *scaled;
  struct {
    i64 row, start;
  } copied = {-1, 0};  // what `rows` holds, which the next block mostly needs too
};
