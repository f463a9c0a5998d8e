// bf16 and int8 instructions in plain C++. They test the kernels on any CPU, and let a sanitizer see what AMX reads.
#define EMULATED

#include "memory.h"

// Of the upper half of each lane. A subnormal number counts as zero.
INLINE Vector widened(Bits x) { return Vector(x & 0xffff0000 & Bits((x & 0x7f800000) != 0)); }

INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  return sum + widened(Bits(a)) * widened(Bits(b)) + widened(Bits(a) << 16) * widened(Bits(b) << 16);
}

INLINE Vector narrowed(Vector first, Vector second) {
  bfloat16 both[2 * LANES];
  store(both, first), store(both + LANES, second);
  return read<Vector>(both);
}

template <bool is_a_signed>
INLINE Vector add_quads(Vector sum, Vector a, Vector b) {
  Bits total = Bits(sum);
  for (int shift = 0; shift < 32; shift += 8) {
    Bits left = Bits(a) << shift;
    total += (is_a_signed ? Bits(Mask(left) >> 24) : left >> 24) * Bits(Mask(Bits(b) << shift) >> 24);
  }
  return Vector(total);
}

namespace amx {

static thread_local float registers[8][16][16];

inline void acquire() {}
inline void release() {}

template <int to>
void zero() {
  __builtin_memset(registers[to], 0, sizeof registers[to]);
}

template <int to>
void load(const void* from, i64 stride) {
  for (int i = 0; i < 16; i++) __builtin_memcpy(registers[to][i], static_cast<const char*>(from) + i * stride, 64);
}

template <int to>
void load_once(const void* from, i64 stride) {
  load<to>(from, stride);
}

template <int from>
void store(float* to, i64 stride) {
  for (int i = 0; i < 16; i++) __builtin_memcpy(to + i * stride / 4, registers[from][i], 64);
}

template <bool is_int8, int sums, int rows, int weight>
void add_product() {
  Vector total[16];
  Bits a[16], b[16];
  __builtin_memcpy(total, registers[sums], sizeof total);
  __builtin_memcpy(a, registers[rows], sizeof a);
  __builtin_memcpy(b, registers[weight], sizeof b);
  for (int i = 0; i < 16; i++)
    for (int word = 0; word < 16; word++)
      total[i] = (is_int8 ? add_quads<true> : add_pairs)(total[i], Vector(Bits{} | a[i][word]), Vector(b[word]));
  __builtin_memcpy(registers[sums], total, sizeof total);
}

}  // namespace amx
