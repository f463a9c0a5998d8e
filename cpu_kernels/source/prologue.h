// What a generated prologue is made of. Each step has just one right result, so the integers are eager's.
#pragma once

#include "epilogue.h"

namespace steps {

INLINE Vector to_i8(Vector x) { return as_stored<int8_t>(x); }

// To the nearest integer, with ties to even.
INLINE Vector round(Vector x) {
#if defined(X86) && LANES == 16
  asm("vrndscaleps $8, %0, %0" : "+v"(x));
#elif defined(X86)
  asm("vroundps $8, %0, %0" : "+x"(x));
#elif defined(__aarch64__)
  x = vrndnq_f32(x);
#else
  for (int i = 0; i < LANES; i++) x[i] = __builtin_nearbyintf(x[i]);
#endif
  return x;
}

}  // namespace steps

template <class T, Spacing spacing>
struct FloatRow {
  const T* first;
  i64 stride, depth;

  INLINE FloatRow(const FloatRows& rows, i64 index)
      : first(static_cast<const T*>(rows.first) + index * rows.row_stride),
        stride(rows.column_stride),
        depth(rows.depth) {}

  // Past the end, the lanes hold the row's first element, which changes neither extreme.
  INLINE Vector operator()(i64 k) const {
    if (__builtin_expect(spacing == ADJACENT && k + LANES <= depth, 1)) return load(first + k);
    i64 count = least(LANES, depth - k);
    return Place<false>{k, count}.inside(load_some(first + k * stride, stride, count), load_some(first, 0, 1)[0]);
  }
};

// Of each of LANES rows, one in each lane. They are NaN if an element is, as PyTorch's are.
struct Extremes {
  Vector low, high;

  template <class Row>
  INLINE void find(const Row& row, int lane) {
    Vector least[2] = {row(0), row(0)}, most[2] = {row(0), row(0)};
    Mask is_nan = {};
    auto take = [&](int chain, Vector x) ALWAYS_INLINE {
      least[chain] = x < least[chain] ? x : least[chain], most[chain] = x > most[chain] ? x : most[chain];
      is_nan |= x != x;
    };
    i64 k = 0;
    for (; k + LANES < row.depth; k += 2 * LANES) take(0, row(k)), take(1, row(k + LANES));
    if (k < row.depth) take(0, row(k));
    take(0, least[1]), take(0, most[1]);
    low[lane] = across_lanes(is_nan ? all(NOT_A_NUMBER) : least[0], steps::minimum);
    high[lane] = across_lanes(is_nan ? all(NOT_A_NUMBER) : most[0], steps::maximum);
  }
};

// The steps on whole rows take divisions, so they run for LANES rows at once. `of_rows(low, high)` runs them, and
// returns a function that writes one lane's row values. That in turn returns the steps for that row's elements.
template <class T, Spacing spacing, class Steps>
INLINE void quantise_rows(const FloatRows& from, const Block& part, int8_t* to, i64 stride, RowValues* found,
                          Steps of_rows) {
  for (i64 top = 0; top < part.rows; top += LANES) {
    int count = least(LANES, part.rows - top);
    Extremes extremes = {};
    for (int i = 0; i < count; i++) extremes.find(FloatRow<T, spacing>(from, part.row + top + i), i);
    auto of_row = of_rows(extremes.low, extremes.high);
    for (int i = 0; i < count; i++) {
      FloatRow<T, spacing> row(from, part.row + top + i);
      auto of_elements = of_row(i, found[top + i].values);
      int8_t* line = to + (top + i) * stride;
      for (i64 k = 0, first = part.column, end = part.columns; k < end; k += LANES)
        store(line + k, of_elements(row(first + k)));
    }
  }
}
