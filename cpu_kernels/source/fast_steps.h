// GELU and its slope for 16-bit results, within the errors that docs/kernels.md gives for the fast forms.
// AVX-512 looks up one of 32 numbers in one instruction, so there a function is 32 pieces of a parabola.
#pragma once

#include "steps.h"

namespace steps {

#if defined(X86) && LANES == 16

// A function of |x| that falls towards 0, and is 0 from its last piece on.
class Pieces {
 public:
  // Each parabola meets the function at three Chebyshev points of its piece.
  explicit Pieces(double (*function)(double)) {
    for (int i = 0; i < COUNT - 1; i++) {
      double middle = (i + 0.5) * WIDTH, reach = 0.433 * WIDTH;
      double left = function(middle - reach), value = function(middle), right = function(middle + reach);
      double slope = (right - left) / (2 * reach), bend = (right - 2 * value + left) / (2 * reach * reach);
      terms[0][i] = value - middle * (slope - bend * middle), terms[1][i] = slope - 2 * bend * middle,
      terms[2][i] = bend;
    }
  }

  // The function for x < 0, and 1 minus it otherwise.
  INLINE Vector mirrored(Vector x) const {
    Vector size = at_most(abs(x), (COUNT - 0.5f) * WIDTH), tail = term(2, size);
    tail = fma(fma(tail, size, term(1, size)), size, term(0, size));
    return Mask(x) < 0 ? tail : 1 - tail;
  }

 private:
  static constexpr int COUNT = 2 * LANES;
  static constexpr float WIDTH = 0.1875f;

  INLINE Vector term(int power, Vector size) const {
    Vector found = load(terms[power]);
    Mask piece = __builtin_convertvector(size * (1 / WIDTH), Mask);
    asm("vpermt2ps %2, %1, %0" : "+v"(found) : "v"(piece), "v"(load(terms[power] + LANES)));
    return found;
  }

  alignas(64) float terms[3][COUNT] = {};
};

inline double tail_above(double a) { return __builtin_erfc(a * 0.7071067811865476) / 2; }

static const Pieces NORMAL_TAIL(tail_above);
static const Pieces GELU_SLOPE([](double a) {
  return tail_above(a) - a * 0.3989422804014327 * __builtin_exp(-a * a / 2);
});

INLINE Vector fast_gelu(Vector x) { return x * NORMAL_TAIL.mirrored(x); }
INLINE Vector fast_gelu_slope(Vector x) { return GELU_SLOPE.mirrored(x); }

#else

INLINE Vector fast_gelu(Vector x) { return gelu(x); }
INLINE Vector fast_gelu_slope(Vector x) { return gelu_slope(x); }

#endif

}  // namespace steps
