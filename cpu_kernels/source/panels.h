// Multiplies a few rows by a packed block of a weight, with a tile of sums in registers.
#pragma once

#include "operands.h"

constexpr i64 TILE_COLUMNS = TILE_VECTORS * LANES;
// The padding keeps the rows out of each other's cache sets.
constexpr i64 ROW_STRIDE = DEEPEST_BLOCK + 16;

// Memory that is asked for a little at a time, so that the arithmetic never waits for it.
struct Upcoming {
  const void* first;
  i64 bytes_per_step;
};

// Each block of the depth is summed from zero, and then added to `earlier`. That lessens the error of a long sum.
template <int vectors>
NEVER_INLINE void multiply_tile(const float* rows, const float* panel, i64 depth, const float* earlier, float* to,
                                i64 stride, Upcoming upcoming) {
  Vector sums[TILE_ROWS][vectors] = {};
  auto step = [&](i64 k) ALWAYS_INLINE {
    Vector weights[vectors];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load(panel + k * TILE_COLUMNS + v * LANES);
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
      Vector x = all(rows[i * ROW_STRIDE + k]);
      UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = accumulate(sums[i][v], x, weights[v]);
    }
  };
  i64 k = 0;
  for (; k + 4 <= depth; k += 4) {
    prefetch(static_cast<const char*>(upcoming.first) + k * upcoming.bytes_per_step, 1);
    UNROLL for (int next = 0; next < 4; next++) step(k + next);
  }
  for (; k < depth; k++) step(k);
  UNROLL for (int i = 0; i < TILE_ROWS; i++)
    UNROLL for (int v = 0; v < vectors; v++) {
      i64 at = i * stride + v * LANES;
      store(to + at, earlier ? sums[i][v] + load(earlier + at) : sums[i][v]);
    }
}

template <int vectors = TILE_VECTORS, class... Arguments>
INLINE void multiply_columns(i64 columns, Arguments... arguments) {
  if constexpr (vectors > 1)
    if (columns <= (vectors - 1) * LANES) return multiply_columns<vectors - 1>(columns, arguments...);
  multiply_tile<vectors>(arguments...);
}

// Into panels of TILE_COLUMNS columns, in the order in which the weight lies in memory.
template <class T>
void pack(Matrix<T> weight, i64 depth, i64 columns, float* to) {
  i64 step = weight.is_transposed() ? depth : 4;
  for (i64 k = 0; k < depth; k += step) {
    if (weight.column_stride == 1)
      for (i64 ahead = k + step; ahead < k + 2 * step; ahead++) prefetch(weight.at(ahead, 0), columns * sizeof(T));
    for (i64 j = 0; j < columns; j += TILE_COLUMNS)
      copy(weight.from(k, j), least(step, depth - k), least(TILE_COLUMNS, columns - j),
           to + j * depth + k * TILE_COLUMNS, TILE_COLUMNS);
  }
}

// The rows that fill up the last tile are zeros: junk could be subnormal, and so slow.
INLINE void pad_rows(float* rows, i64 count, i64 depth) {
  for (i64 i = count; i % TILE_ROWS; i++) __builtin_memset(rows + i * ROW_STRIDE, 0, depth * sizeof(float));
}
