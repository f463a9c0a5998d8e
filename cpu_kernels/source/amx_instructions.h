// AMX has eight registers of 16 lines of 64 bytes. Strides count bytes.
#pragma once
#ifndef EMULATED  // tests define their own, for a CPU without them

#include "vector.h"

namespace amx {

INLINE void acquire() {
  static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

INLINE void release() { asm volatile("tilerelease"); }

template <int to>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(to));
}

template <int to>
INLINE void load(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(to) : "memory");
}

// Without pushing anything out of L1.
template <int to>
INLINE void load_once(const void* from, i64 stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(to) : "memory");
}

template <int from>
INLINE void store(float* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(from) : "memory");
}

template <bool is_int8, int sums, int lines, int strip>
INLINE void add_product() {
  if constexpr (is_int8) asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(lines), "i"(strip));
  else asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(lines), "i"(strip));
}

}  // namespace amx

#endif
