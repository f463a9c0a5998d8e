// Loads that widen each dtype to fp32, and stores that round to nearest, ties to even. Nothing need be aligned.
#pragma once

#include "vector.h"

template <class T>
INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

// What an instruction reads from memory.
template <int size>
INLINE auto& operand(const void* from) {
  return *static_cast<const char (*)[size]>(from);
}

INLINE Vector load(const float* from) { return read<Vector>(from); }
INLINE void store(float* to, Vector x) { write(to, x); }

// A word in each lane, bit for bit.
INLINE Vector broadcast(const void* word) {
#ifdef X86
  Vector x;
  asm("vbroadcastss %1, %0" : "=v"(x) : "m"(operand<4>(word)));
  return x;
#else
  return Vector(Bits{} | read<uint32_t>(word));
#endif
}

INLINE Vector load(const bfloat16* from) {
  Bits bits;
#ifdef X86
  asm("vpmovzxwd %1, %0" : "=v"(bits) : "m"(operand<2 * LANES>(from)));
#else
  bits = __builtin_convertvector(read<Halves>(from), Bits);
#endif
  return Vector(bits << 16);
}

// The result is in the upper half of each lane. The lower half is junk.
INLINE Bits rounded_to_bfloat16(Vector x) {
  Bits bits = Bits(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : Bits(all(NOT_A_NUMBER));
}

INLINE void store(bfloat16* to, Vector x) {
  write(to, __builtin_convertvector(rounded_to_bfloat16(x) >> 16, Halves));
}

INLINE Vector load(const float16* from) {
  Vector x;
#ifdef X86
  asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(operand<2 * LANES>(from)));
#elif defined(__aarch64__)
  x = vcvt_f32_f16(read<float16x4_t>(from));
#else
  for (int i = 0; i < LANES; i++) x[i] = read<_Float16>(from + i);
#endif
  return x;
}

INLINE void store(float16* to, Vector x) {
#ifdef X86
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  write(to, halves);
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32(x));
#else
  for (int i = 0; i < LANES; i++) write(to + i, _Float16(x[i]));
#endif
}

INLINE Mask load_integers(const int8_t* from) {
#ifdef X86
  Mask x;
  asm("vpmovsxbd %1, %0" : "=v"(x) : "m"(operand<LANES>(from)));
  return x;
#else
  typedef int8_t SignedBytes __attribute__((vector_size(LANES)));
  return __builtin_convertvector(read<SignedBytes>(from), Mask);
#endif
}

INLINE Vector load(const int8_t* from) { return __builtin_convertvector(load_integers(from), Vector); }

// By way of 16 bits, or GCC would convert one lane at a time.
INLINE Bytes low_bytes(Mask x) {
#if defined(X86) && LANES == 16
  Bytes bytes;
  asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(x));
  return bytes;
#else
  return __builtin_convertvector(__builtin_convertvector(x, Halves), Bytes);
#endif
}

// As PyTorch's cast, this one drops the fraction and wraps around.
INLINE void store(int8_t* to, Vector x) { write(to, low_bytes(__builtin_convertvector(x, Mask))); }

INLINE Mask load(const bool* from) {
  Mask bytes;
#ifdef X86
  asm("vpmovzxbd %1, %0" : "=v"(bytes) : "m"(operand<LANES>(from)));
#else
  bytes = __builtin_convertvector(read<Bytes>(from), Mask);
#endif
  return bytes != 0;
}

INLINE void store(bool* to, Mask x) { write(to, low_bytes(x & 1)); }

// The first `count` lanes, from elements that lie `stride` apart. The others are zero.
template <class T>
INLINE auto load_some(const T* from, i64 stride, i64 count) {
  T gathered[LANES] = {};
  for (i64 i = 0; i < count; i++) gathered[i] = from[i * stride];
  return load(gathered);
}

template <class T, class Value>
INLINE void store_some(T* to, Value x, i64 count) {
  T rounded[LANES];
  store(rounded, x);
  __builtin_memcpy(to, rounded, count * sizeof(T));
}

// The nearest value that a T can hold.
template <class T>
INLINE Vector as_stored(Vector x) {
  T rounded[LANES];
  store(rounded, x);
  return load(rounded);
}

template <>
INLINE Vector as_stored<bfloat16>(Vector x) {
  return Vector(rounded_to_bfloat16(x) & 0xffff0000);
}

// Asks for the cache lines of `bytes` bytes. They need not exist.
INLINE void prefetch(const void* first, i64 bytes) {
  for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(first) + at, 0, 2);
}

// A result's memory was often last read by another core, and a store would wait for that core to give it up.
INLINE void prefetch_to_write(const void* line) {
#ifdef X86
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1, 2);
#endif
}
