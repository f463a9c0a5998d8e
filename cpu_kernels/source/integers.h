// Words of int8, whose sums are exact. A `Vector` then holds the bits of int32, and they wrap around as PyTorch's do.
#pragma once

#include "words.h"

struct IntegerSums {
  static constexpr bool IS_INTEGER = true, IS_SHIFTED = false;

  static INLINE Vector add_sums(Vector a, Vector b) { return Vector(Bits(a) + Bits(b)); }
  static INLINE uint32_t total(Vector sums) {
    float bits = across_lanes(sums, [](Vector a, Vector b) ALWAYS_INLINE { return add_sums(a, b); });
    return read<uint32_t>(&bits);
  }
  static INLINE void add_lanes(float* to, Vector sums) { write(to, read<uint32_t>(to) + total(sums)); }
  static INLINE Vector as_floats(Vector sums) { return __builtin_convertvector(Mask(sums), Vector); }
  static INLINE Vector in_panel(Vector words) { return words; }
};

// Two int8, each widened to 16 bits, for a CPU with no dot product. AVX2's product of bytes would saturate.
struct Shorts : IntegerSums {
  using Native = int16_t;
  static constexpr i64 PER_WORD = 2;

  static INLINE Vector along(const int8_t* first) {
#ifdef X86
    Vector words;
    asm("vpmovsxbw %1, %0" : "=v"(words) : "m"(operand<2 * LANES>(first)));
    return words;
#else
    typedef int8_t Narrow __attribute__((vector_size(2 * LANES)));
    typedef int16_t Wide __attribute__((vector_size(4 * LANES)));
    return Vector(__builtin_convertvector(read<Narrow>(first), Wide));
#endif
  }

  static INLINE Vector across(const int8_t* first, i64 stride) {
    return Vector((Bits(load_integers(first)) & 0xffff) | Bits(load_integers(first + stride)) << 16);
  }

  static INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#ifdef X86
    Vector product;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
    return sum;
#else
    auto low = [](Vector x) ALWAYS_INLINE { return Mask(Bits(x) << 16) >> 16; };
    return add_sums(sum, Vector(low(a) * low(b) + (Mask(a) >> 16) * (Mask(b) >> 16)));
#endif
  }
};

#ifndef EMULATED  // tests define their own, for a CPU without them
// Each lane adds the products of four bytes. On x86 those of `a` are unsigned.
template <bool is_a_signed>
INLINE Vector add_quads(Vector sum, Vector a, Vector b) {
  if constexpr (is_a_signed)
#ifdef __aarch64__
    asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
    static_assert(!is_a_signed);
  else if constexpr (LANES == 16) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}
#endif

// Four int8, for AMX and for the dot products.
struct Quads : IntegerSums {
  using Native = int8_t;
  static constexpr i64 PER_WORD = 4;

  static INLINE Vector along(const int8_t* first) { return read<Vector>(first); }

  static INLINE Vector across(const int8_t* first, i64 stride) {
    Bits words = {};
    UNROLL for (int k = 0; k < 4; k++) words |= (Bits(load_integers(first + k * stride)) & 0xff) << 8 * k;
    return Vector(words);
  }
};

// VNNI wants one operand unsigned. So the panel holds a + 128, and each sum starts from -128 times its line's total.
template <bool is_shifted>
struct QuadsOnVectors : Quads {
  static constexpr bool IS_SHIFTED = is_shifted;

  static INLINE Vector in_panel(Vector words) { return IS_SHIFTED ? Vector(Bits(words) ^ 0x80808080) : words; }
  static INLINE Vector add_product(Vector sum, Vector a, Vector b) { return add_quads<!IS_SHIFTED>(sum, a, b); }

  static INLINE uint32_t start_of_sum(const char* line, i64 words) {
    Vector sum = {}, shift = in_panel(Vector{});
    i64 k = 0;
    for (; k + LANES <= words; k += LANES) sum = add_product(sum, shift, read<Vector>(line + 4 * k));
    if (k == words) return -total(sum);
    Vector rest = {};
    __builtin_memcpy(&rest, line + 4 * k, 4 * (words - k));
    return -total(add_product(sum, shift, rest));
  }
};

using Vnni = QuadsOnVectors<true>;
using ArmDot = QuadsOnVectors<false>;
