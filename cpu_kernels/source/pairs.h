// Copies bf16 into squares of 16 lines, each the size of an AMX register. A 32-bit lane has two neighbours along
// the depth. A square of the left operand has a line for each row. One of a weight has a line for each pair.
#pragma once

#include "operands.h"

namespace pairs {

constexpr i64 LINES = 16, DEPTH = 32;  // of one square
constexpr i64 SIZE = LINES * LANES;    // of one square, in floats
static_assert(LANES == 16 && sizeof(Element) == 2);

INLINE Vector paired(const bfloat16* even, const bfloat16* odd) {
  return Vector(Bits(::load(even)) >> 16 | Bits(::load(odd)));
}

// `line(i)` gives the square's lines, or with `transposes` its columns.
template <bool transposes, class Line>
INLINE void fill(float* to, Line line) {
  Vector square[LINES];
  UNROLL for (int i = 0; i < LINES; i++) square[i] = line(i);
  if constexpr (transposes) transpose(square);
  UNROLL for (int i = 0; i < LINES; i++) ::store(to + i * LANES, square[transposes ? column_at(i) : i]);
}

// At an edge, or where neither stride is one. What is missing is zero.
template <bool is_weight>
NEVER_INLINE void pack_some(const Rows& x, i64 count, i64 depth, float* to) {
  bfloat16 whole[LINES][DEPTH] = {};
  for (i64 i = 0; i < count; i++) {
    if (x.matrix.column_stride == 1) __builtin_memcpy(whole[i], x.at(i), depth * sizeof(bfloat16));
    else for (i64 k = 0; k < depth; k++) whole[i][k] = x.at(i)[k * x.matrix.column_stride];
  }
  fill<is_weight>(to, [&](int i) ALWAYS_INLINE { return read<Vector>(whole[i]); });
}

template <bool is_weight>
INLINE void pack_square(const Rows& x, i64 count, i64 depth, float* to) {
  const Matrix<bfloat16>& m = x.matrix;
  bool is_whole = count >= LINES && depth >= DEPTH;
  if (is_whole && m.column_stride == 1)
    fill<is_weight>(to, [&](int i) ALWAYS_INLINE { return read<Vector>(x.at(i)); });
  else if (is_whole && m.row_stride == 1 && !x.index)
    fill<!is_weight>(to, [&](int i) ALWAYS_INLINE { return paired(m.at(0, 2 * i), m.at(0, 2 * i + 1)); });
  else
    pack_some<is_weight>(x, least(count, LINES), least(depth, DEPTH), to);
}

// Into panels of two squares' rows, in the order in which they lie in memory. A weight is given transposed.
template <bool is_weight>
void pack(Rows x, i64 count, i64 depth, float* to) {
  i64 steps = parts(depth, DEPTH), height = round_up(count, 2 * LINES);
  auto pack_at = [&](i64 top, i64 step) ALWAYS_INLINE {
    float* place = to + ((top / (2 * LINES) * steps + step) * 2 + top / LINES % 2) * SIZE;
    pack_square<is_weight>(x.from(least(top, count - 1), step * DEPTH), count - top, depth - step * DEPTH, place);
  };
  if (x.matrix.is_transposed()) {
    for (i64 step = 0; step < steps; step++)
      for (i64 top = 0; top < height; top += LINES) {
        // Two squares share each cache line, so each fetches half of those that the next step needs.
        i64 next = (step + 1) * DEPTH + top % DEPTH;
        for (i64 k = next; is_weight && k < next + LINES; k++) prefetch(x.matrix.at(top, k), 1);
        pack_at(top, step);
      }
  } else {
    for (i64 top = 0; top < height; top += LINES)
      for (i64 step = 0; step < steps; step++) {
        for (i64 i = LINES; is_weight && i < 2 * LINES; i++) prefetch(x.matrix.at(top + i, step * DEPTH), 1);
        pack_at(top, step);
      }
  }
}

}  // namespace pairs
