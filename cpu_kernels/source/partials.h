// Finishes reductions from their partial results.
//
// No two threads add to one number. Each block leaves its own partial result in fp32, and these are merged in a
// fixed order, so that no result depends on which thread took which block.
#pragma once

#include "call.h"
#include "steps.h"

// `count` rows of `width` numbers, of which each column is merged into one.
struct Partials {
  float* first;
  i64 count, width;

  INLINE Vector at(i64 row, i64 column) const {
    const float* from = first + row * width + column;
    return column + LANES <= width ? load(from) : load_some(from, 1, width - column);
  }

  // In fp64, because a million rows leave twenty thousand terms.
  template <class Term>
  INLINE Vector sum(Term term) const {
    typedef double Wide __attribute__((vector_size(8 * LANES)));
    Wide total = {};
    for (i64 row = 0; row < count; row++) total += __builtin_convertvector(term(row), Wide);
    return __builtin_convertvector(total, Vector);
  }
};

// Writes the sums to elements that lie `stride` apart.
template <class T>
void merge_sums(const Partials& partials, T* to, i64 stride) {
  for (i64 column = 0; column < partials.width; column += LANES) {
    T rounded[LANES];
    store(rounded, partials.sum([&](i64 row) ALWAYS_INLINE { return partials.at(row, column); }));
    for (i64 i = 0; i < least(LANES, partials.width - column); i++) to[(column + i) * stride] = rounded[i];
  }
}

// Each partial sum of exponentials is moved from its own maximum to that of the whole row.
inline void merge_softmax(const Partials& maxima, const Partials& sums, float* maximum, float* total) {
  for (i64 column = 0; column < maxima.width; column += LANES) {
    Vector top = all(-INF);
    for (i64 row = 0; row < maxima.count; row++) top = steps::maximum(top, maxima.at(row, column));
    Vector sum = sums.sum([&](i64 row) ALWAYS_INLINE {
      return sums.at(row, column) * steps::exp(maxima.at(row, column) - top);
    });
    i64 count = least(LANES, maxima.width - column);
    store_some(maximum + column, top, count), store_some(total + column, sum, count);
  }
}
