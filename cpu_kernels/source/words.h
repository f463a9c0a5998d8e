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

INLINE Vector load(const Narrowed* from) {
  Element rounded[LANES];
  store(rounded, read<Vector>(from));
  return load(rounded);
}

struct Floats {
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
