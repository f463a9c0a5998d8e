// The arithmetic takes its operands in 32-bit words, each of which holds one or more neighbours along the depth.
//
// A format says what a word holds. `along` makes a vector of words from elements that follow each other in the depth.
// `across` makes one word for each of LANES neighbouring lines, whose next elements lie `stride` further on.
#pragma once

#include "memory.h"

using Element = ELEMENT;

// An fp32 weight that the graph casts to the product's dtype. It is rounded as it is read.
struct Narrowed {
  float value;
};

INLINE Vector load(const Narrowed* from) { return as_stored<Element>(read<Vector>(from)); }

// What the formats whose sums are in fp32 have in common. integers.h has the others.
struct FloatSums {
  static constexpr bool IS_INTEGER = false, IS_SHIFTED = false;

  static INLINE Vector add_sums(Vector a, Vector b) { return a + b; }
  static INLINE void add_lanes(float* to, Vector sums) { *to += sum_of_lanes(sums); }
  static INLINE Vector as_floats(Vector sums) { return sums; }
  static INLINE Vector in_panel(Vector words) { return words; }
};

struct Floats : FloatSums {
  using Native = float;
  static constexpr i64 PER_WORD = 1;

  template <class T>
  static INLINE Vector along(const T* first) {
    return load(first);
  }

  template <class T>
  static INLINE Vector across(const T* first, i64) {
    return load(first);
  }

  static INLINE void store_words(float* to, Vector x, Vector next) { store(to, x), store(to + LANES, next); }
  static INLINE Vector add_product(Vector sum, Vector a, Vector b) { return accumulate(sum, a, b); }
};
