// AMX's instructions in plain C++. They test the kernel on any CPU, and let a sanitizer see what it reads.
#define AMX_INSTRUCTIONS

#include "vector.h"

namespace amx {

static thread_local float registers[8][16][16];

inline void acquire() {}
inline void release() {}

template <int to>
void zero() {
  __builtin_memset(registers[to], 0, sizeof registers[to]);
}

template <int to>
void load(const float* from, i64 stride) {
  for (int i = 0; i < 16; i++) __builtin_memcpy(registers[to][i], from + i * stride, 64);
}

template <int to>
void load_once(const float* from, i64 stride) {
  load<to>(from, stride);
}

template <int from>
void store(float* to, i64 stride) {
  for (int i = 0; i < 16; i++) __builtin_memcpy(to + i * stride, registers[from][i], 64);
}

template <int sums, int rows, int weight>
void add_product() {
  Vector total[16];
  Bits a[16], b[16];
  __builtin_memcpy(total, registers[sums], sizeof total);
  __builtin_memcpy(a, registers[rows], sizeof a);
  __builtin_memcpy(b, registers[weight], sizeof b);
  for (int i = 0; i < 16; i++)
    for (int pair = 0; pair < 16; pair++) {
      total[i] += Vector(a[i] << 16)[pair] * Vector(b[pair] << 16);
      total[i] += Vector(a[i] & 0xffff0000)[pair] * Vector(b[pair] & 0xffff0000);
    }
  __builtin_memcpy(registers[sums], total, sizeof total);
}

}  // namespace amx
