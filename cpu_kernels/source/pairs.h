// Words of two bf16, for AMX and for AVX-512's dot product, which on AMD's CPUs is twice as fast as fp32.
// These instructions count a subnormal number as zero, as PyTorch's product does on the same CPU.
#pragma once

#include "words.h"

#ifndef EMULATED  // tests define their own, for a CPU without them
INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Both vectors in bf16, end to end.
INLINE Vector narrowed(Vector first, Vector second) {
  Vector both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}
#endif

struct Pairs : FloatSums {
  using Native = bfloat16;
  static constexpr i64 PER_WORD = 2;
  static_assert(LANES == 16);

  static INLINE Vector along(const bfloat16* first) { return read<Vector>(first); }
  static INLINE Vector along(const Narrowed* first) { return along(&first->value); }

  template <class T>
  static INLINE Vector along(const T* first) {
    return narrowed(load(first), load(first + LANES));
  }

  static INLINE Vector across(const bfloat16* first, i64 stride) {
    return Vector(Bits(load(first)) >> 16 | Bits(load(first + stride)));
  }

  static INLINE Vector across(const Narrowed* first, i64 stride) { return across(&first->value, stride); }

  template <class T>
  static INLINE Vector across(const T* first, i64 stride) {
    bfloat16 both[2 * LANES];
    write(both, narrowed(load(first), load(first + stride)));
    return across(both, LANES);
  }

  static INLINE void store_words(float* to, Vector x, Vector next) { store(to, narrowed(x, next)); }
  static INLINE Vector add_product(Vector sum, Vector a, Vector b) { return add_pairs(sum, a, b); }
};
