// The steps of an epilogue, within a few units in the last place, with PyTorch's infinities and NaNs.
// Each polynomial is a minimax fit on the range beside it, rounded to fp32 one coefficient at a time.
#pragma once

#include "memory.h"

namespace steps {

// A bool that has been through `where` is a number, so either may come.
INLINE Mask truth(Mask x) { return x; }
INLINE Mask truth(Vector x) { return x != 0; }
INLINE Vector to_f32(Mask x) { return Vector(x & Mask(all(1))); }
INLINE Vector to_f32(Vector x) { return x; }

INLINE Vector to_bf16(Vector x) { return as_stored<bfloat16>(x); }
INLINE Vector to_f16(Vector x) { return as_stored<float16>(x); }

INLINE Vector abs(Vector x) { return Vector(Bits(x) & 0x7fffffff); }
INLINE Vector with_sign_of(Vector x, Vector positive) { return Vector(Bits(positive) | (Bits(x) & 0x80000000)); }
INLINE Vector sqrt(Vector x) { return square_root(x); }
INLINE Vector minimum(Vector a, Vector b) { return ((b < a) | (b != b)) ? b : a; }
INLINE Vector maximum(Vector a, Vector b) { return ((b > a) | (b != b)) ? b : a; }
INLINE Vector at_most(Vector x, float bound) { return x > bound ? all(bound) : x; }
INLINE Vector at_least(Vector x, float bound) { return x < bound ? all(bound) : x; }

// c0 + c1 x + c2 x^2 ...
template <class... Rest>
INLINE Vector polynomial(Vector x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return all(c0);
  else return fma(polynomial(x, rest...), x, all(c0));
}

// Adding this to a small number leaves the nearest integer in the low bits.
constexpr float ROUNDER = 12582912.f;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.6931472f, REST_OF_LN_2 = -1.9046542e-9f;

// x 2^n, where both x and the result are normal numbers. Only the low nine bits of n count.
INLINE Vector scaled(Vector x, Bits n) { return Vector(Bits(x) + (n << 23)); }

// exp(x) = 2^n (1 + excess).
struct Exponential {
  Mask n;
  Vector excess;

  INLINE explicit Exponential(Vector x) {
    Vector rounded = fma(x, all(LOG2_E), all(ROUNDER)), whole = rounded - ROUNDER;
    Vector r = fma(whole, all(-REST_OF_LN_2), fma(whole, all(-LN_2), x));  // |r| <= ln(2) / 2
    n = Mask(Bits(rounded) - Bits(all(ROUNDER)));
    excess = fma(r * r, polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366272f, 0.0013870697f), r);
  }
};

INLINE Vector exp(Vector x) {
  // Masked logits are common, and multiplying one down to zero would take the CPU's slow path.
  Mask vanishes = x < -104.f;
  Exponential e(Vector(Mask(at_most(x, 89)) & ~vanishes));
  // Two factors, so that the result can be subnormal or infinite.
  Mask half = e.n >> 1;
  Vector first = scaled(all(1), Bits(half)), second = scaled(all(1), Bits(e.n - half));
  return Vector(Mask(fma(e.excess, first, first) * second) & ~vanishes);
}

// 2^r for |r| <= 1 / 2. The short form is within 3e-6.
template <bool is_short>
INLINE Vector near_power_of_two(Vector r) {
  if constexpr (is_short) return polynomial(r, 1.f, 0.69312419f, 0.24024099f, 0.055906425f, 0.0095828527f);
  else return polynomial(r, 1.f, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269407f);
}

// For x up to 88. It gives 0 in place of a subnormal number.
template <bool is_short>
INLINE Vector bounded_exp(Vector x) {
  Vector rounded = fma(x, all(LOG2_E), all(ROUNDER + 127)), r = fma(x, all(LOG2_E), ROUNDER + 127 - rounded);
  return x < -87.f ? all(0) : near_power_of_two<is_short>(r) * Vector(Bits(rounded) << 23);
}

// For x from -87 to 88.
INLINE Vector moderate_expm1(Vector x) {
  Exponential e(x);
  Vector power = scaled(all(1), Bits(e.n));
  return fma(e.excess, power, power - 1);
}

INLINE Vector expm1(Vector x) {
  return x > 80.f ? exp(x) : x == 0 ? x : moderate_expm1(at_least(at_most(x, 80), -80));
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + exp(-x)); }

INLINE Vector tanh(Vector x) {
  Vector size = at_most(abs(x), 10), e = moderate_expm1(size + size);
  return with_sign_of(x, e / (e + 2));
}

INLINE Vector log(Vector x) {
  Mask subnormal = x < 0x1p-126f;
  Vector normal = subnormal ? x * 0x1p23f : x;
  Mask n = Mask(Bits(normal) - Bits(all(0.70710677f))) >> 23;
  Vector f = scaled(normal, Bits(-n)) - 1;  // from sqrt(1 / 2) - 1 to sqrt(2) - 1
  Vector whole = __builtin_convertvector(n - (subnormal & 23), Vector);
  Vector p = polynomial(
      f, -0.4999999f, 0.33333948f, -0.25001782f, 0.19962151f, -0.16570109f, 0.14916925f, -0.1430936f, 0.087394305f);
  Vector y = fma(whole, all(LN_2), fma(f * f, p, fma(whole, all(REST_OF_LN_2), f)));
  return x == INF ? x : x > 0 ? y : x == 0 ? all(-INF) : all(NOT_A_NUMBER);
}

INLINE Vector log1p(Vector x) {
  Vector sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log(sum) + (((sum > 0) & (sum < INF)) ? lost : all(0));
}

// The normal distribution's weight above a, for a >= 0. From 6 on, 1 minus it is 1, and it counts as 0.
INLINE Vector normal_tail(Vector a) {
  Vector logarithm = polynomial(
      a, -1.f, -1.1511075f, -0.45918092f, -0.052597307f, 0.007232211f, -2.809522e-4f, -1.212846e-4f, 2.4753823e-5f,
      -1.5430256e-6f);
  Vector rounded = logarithm + ROUNDER, r = logarithm - (rounded - ROUNDER);  // |r| <= 1 / 2
  Vector power = near_power_of_two<false>(r);
  return Vector(Mask(scaled(power, Bits(rounded))) & (a < 6.f));
}

INLINE Vector normal_cdf(Vector x) {
  Vector tail = normal_tail(abs(x));
  return Mask(x) < 0 ? tail : 1 - tail;
}

INLINE Vector erf(Vector x) {
  Vector p = polynomial(  // for |x| <= 1
      x * x, 0.12837912f, -0.37612313f, 0.112800166f, -0.026705189f, 0.004908869f, -5.5902265e-4f);
  Vector far = fma(normal_tail(abs(x) * 1.41421356f), all(-2), all(1));
  return abs(x) >= 1.f ? with_sign_of(x, far) : fma(x, p, x);
}

INLINE Vector gelu(Vector x) { return x * normal_cdf(x); }

INLINE Vector gelu_slope(Vector x) {
  // The density is 2 to this power. It counts as 0 just before it would be subnormal.
  Vector logarithm = fma(x * x, all(-0.5f * LOG2_E), all(-1.32574806f));
  Vector rounded = logarithm + ROUNDER, r = logarithm - (rounded - ROUNDER);
  Vector power = near_power_of_two<false>(r);
  return fma(x, Vector(Mask(scaled(power, Bits(rounded))) & (logarithm > -125.f)), normal_cdf(x));
}

// sin(x + quarters pi / 2).
template <int quarters>
INLINE Vector wave(Vector x) {
  Vector rounded = fma(x, all(0.318309886f), all(0.5f * quarters)) + ROUNDER;
  Vector turns = fma(rounded - ROUNDER, all(-2), all(quarters));
  Vector r = fma(turns, all(-1.7151245e-15f), fma(turns, all(-4.371139e-8f), fma(turns, all(1.5707964f), x)));
  Vector p = polynomial(r * r, -0.1666666f, 0.0083330665f, -1.9809374e-4f, 2.604806e-6f);  // |r| <= pi / 2
  Vector y = Vector(Bits(r == 0 ? r : fma(r * r * r, p, r)) ^ Bits(rounded) << 31);
  // Three terms of pi are too few for large arguments.
  if (sum_of_lanes(to_f32(abs(x) > 30000.f)) > 0)
    for (int i = 0; i < LANES; i++)
      if (__builtin_fabsf(x[i]) > 30000.f) y[i] = quarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  return y;
}

INLINE Vector sin(Vector x) { return x == 0 ? x : wave<0>(x); }
INLINE Vector cos(Vector x) { return wave<1>(x); }

}  // namespace steps
