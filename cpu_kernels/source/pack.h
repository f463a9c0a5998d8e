// Copies part of an operand into the order in which the arithmetic reads it, and widens it to fp32 on the way.
#pragma once

#include "memory.h"

template <class T>
struct Matrix {
  const T* first;
  i64 row_stride, column_stride;

  INLINE const T* at(i64 row, i64 column) const { return first + row * row_stride + column * column_stride; }
  INLINE Matrix from(i64 row, i64 column) const { return {at(row, column), row_stride, column_stride}; }
  INLINE bool is_transposed() const { return row_stride == 1 && column_stride != 1; }
};

// One stage of a transposition. The first two stay within groups of four lanes, as x86's cheap shuffles do.
template <int size, int upper>
struct Exchange {
  static constexpr int lane(int i) {
    if (size == 1) return (i & ~3) + 2 * upper + (i >> 1 & 1) + (i & 1) * LANES;
    return (i & ~size) + size * upper + (i & size ? LANES : 0);
  }
};

// Afterwards column j is in square[column_at(j)].
template <int size = 1>
INLINE void transpose(Vector (&square)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i & size) continue;
    Vector a = square[i], b = square[i + size];
    square[i] = shuffle<Exchange<size, 0>>(a, b);
    square[i + size] = shuffle<Exchange<size, 1>>(a, b);
  }
  if constexpr (2 * size < LANES) transpose<2 * size>(square);
}

constexpr int column_at(int j) { return (j & ~3) | (j & 1) << 1 | (j >> 1 & 1); }

template <class T>
INLINE void copy_rows(Matrix<T> source, i64 rows, i64 columns, float* to, i64 stride) {
  for (i64 i = 0; i < rows; i++, to += stride) {
    const T* row = source.at(i, 0);
    i64 j = 0;
    if (source.column_stride == 1) {
#pragma GCC unroll 4
      for (; j + LANES <= columns; j += LANES) store(to + j, load(row + j));
    }
    for (; j < columns; j += LANES)
      store(to + j, load_some(row + j * source.column_stride, source.column_stride, least(LANES, columns - j)));
  }
}

template <class T>
void copy_transposed(Matrix<T> source, i64 rows, i64 columns, float* to, i64 stride) {
  i64 whole_rows = rows - rows % LANES, whole_columns = columns - columns % LANES;
  for (i64 j = 0; j < whole_columns; j += LANES)
    for (i64 i = 0; i < whole_rows; i += LANES) {
      const T* first = source.first + i + j * source.column_stride;
      Vector square[LANES];
      UNROLL for (int k = 0; k < LANES; k++) {
        square[k] = load(first + k * source.column_stride);
        if (i % (64 / sizeof(T)) == 0) prefetch(first + (k + LANES) * source.column_stride, 1);
      }
      transpose(square);
      UNROLL for (int k = 0; k < LANES; k++) store(to + (i + k) * stride + j, square[column_at(k)]);
    }
  copy_rows(source.from(0, whole_columns), whole_rows, columns - whole_columns, to + whole_columns, stride);
  copy_rows(source.from(whole_rows, 0), rows - whole_rows, columns, to + whole_rows * stride, stride);
}

// Each row of the copy is padded with zeros to whole vectors.
template <class T>
INLINE void copy(Matrix<T> source, i64 rows, i64 columns, float* to, i64 stride) {
  if (source.is_transposed()) copy_transposed(source, rows, columns, to, stride);
  else copy_rows(source, rows, columns, to, stride);
}
