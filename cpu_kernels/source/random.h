// Inductor's random numbers on a CPU, a vector at a time. They are the first word of Philox 4x32-10.
#pragma once

#include "vector.h"

namespace philox {

// Each word lies in the low half of a 64-bit lane, so a round needs no shuffle. The high halves hold junk.
typedef uint64_t Words __attribute__((vector_size(4 * LANES)));

constexpr uint32_t FACTORS[] = {0xD2511F53, 0xCD9E8D57}, KEY_STEPS[] = {0x9E3779B9, 0xBB67AE85};

INLINE Words words(uint32_t x) { return Words(Bits{} + x); }

// Whole 64-bit products of the low halves.
INLINE Words times(Words x, uint32_t factor) {
#if defined(X86)
  Words product;
  asm("vpmuludq %2, %1, %0" : "=v"(product) : "v"(x), "v"(words(factor)));
  return product;
#elif defined(__aarch64__)
  return Words(vmull_n_u32(vmovn_u64(uint64x2_t(x)), factor));
#else
  return (x & 0xFFFFFFFF) * factor;
#endif
}

// The key is (seed, 0) and the counter (offset, 0, 0, 0), so half of each of the first two rounds is known.
INLINE Words first_word(uint32_t seed, Words offset) {
  uint64_t known = uint64_t(seed) * FACTORS[0];
  Words p = times(offset, FACTORS[0]), q = times(p >> 32, FACTORS[1]);
  Words a = (q >> 32) ^ words(seed + KEY_STEPS[0]), b = q;
  Words c = p ^ words(uint32_t(known >> 32) ^ KEY_STEPS[1]), d = words(uint32_t(known));
  UNROLL
  for (uint32_t round = 2; round < 10; round++) {
    p = times(a, FACTORS[0]), q = times(c, FACTORS[1]);
    a = (q >> 32) ^ b ^ words(seed + round * KEY_STEPS[0]), b = q;
    c = (p >> 32) ^ d ^ words(round * KEY_STEPS[1]), d = p;
  }
  return a;
}

}  // namespace philox

// Lane i is Inductor's rand(seed, first + i), in [0, 1). Like Inductor, it takes the low 32 bits of both.
INLINE Vector uniform(i64 seed, i64 first) {
  using philox::Words;
  Bits offsets = Bits(lane_numbers()) + uint32_t(first);
  Words even = philox::first_word(seed, Words(offsets)), odd = philox::first_word(seed, Words(offsets + 1));
  Mask bits = Mask((even & 0xFFFFFFFF) | odd << 32) & 0x7FFFFFFF;
  return __builtin_convertvector(bits, Vector) * 4.6566127342e-10f;
}
