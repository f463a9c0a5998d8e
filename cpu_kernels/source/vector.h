// Vectors of fp32, on the vector types that GCC and Clang have for every instruction set.
// Only fma, square roots and conversions name instructions. <immintrin.h> would triple the time to compile.
#pragma once

#include <stdint.h>
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX2__))
#define X86
#endif

using i64 = int64_t;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));  // all ones or all zeros, or any integers
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

// Words of the depth that are summed in registers. So many of a tile's lines take under half of a small L1.
constexpr i64 CHUNK = 384;
constexpr i64 SUMMED_ROWS = 48;      // of one partial column sum; no block of rows may cut one
constexpr i64 WIDEST_REDUCED = 768;  // the columns of a block whose rows are reduced

struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};

constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts(i64 size, i64 part) { return (size + part - 1) / part; }
INLINE i64 round_up(i64 size, i64 part) { return parts(size, part) * part; }

// Subtracting zero, unlike adding it, keeps the sign of -0.
INLINE Vector all(float x) { return x - Vector{}; }

#if LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif

INLINE Mask lane_numbers() { return Mask{EACH_LANE()}; }

// Lane i of the result is lane From::lane(i) of a and b, laid end to end.
template <class From>
INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, EACH_LANE(From::lane));
#else
  return __builtin_shuffle(a, b, Mask{EACH_LANE(From::lane)});
#endif
}

// Kernels are compiled without contraction, so a value has the same bits whatever is computed beside it.
INLINE Vector fma(Vector a, Vector b, Vector c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(X86) && LANES == 16
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(X86)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// For loops that need every register. Left to itself, GCC moves the sums about and spills some.
INLINE Vector accumulate(Vector sum, Vector a, Vector b) {
#ifdef X86
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

INLINE Vector square_root(Vector x) {
#ifdef X86
  asm("vsqrtps %0, %0" : "+v"(x));
#else
  for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
  return x;
}

template <int distance>
struct Neighbour {
  static constexpr int lane(int i) { return i ^ distance; }
};

// Combines all lanes, always in the same order.
template <int distance = LANES / 2, class Combine>
INLINE float across_lanes(Vector x, Combine combine) {
  if constexpr (distance == 0) return x[0];
  else return across_lanes<distance / 2>(combine(x, shuffle<Neighbour<distance>>(x, x)), combine);
}

INLINE float sum_of_lanes(Vector x) {
  return across_lanes(x, [](Vector a, Vector b) ALWAYS_INLINE { return a + b; });
}
