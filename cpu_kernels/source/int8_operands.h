// Operands that are computed as they are read: rows that a prologue quantises, and int8 weights that have scales.
// Each is made a small piece at a time, in a thread's own memory.
#pragma once

#include "operands.h"
#include "scratch.h"

class QuantisedRows {
 public:
  // For blocks of so many rows, of which `at_once` are read at a time.
  QuantisedRows(i64 rows, i64 at_once, i64 depth) : rows(rows), at_once(at_once), stride(round_up(depth, 64) + 64) {}

  Scratch::Part memory() {
    return {&room, Unit::IS_INTEGER ? (rows * i64(sizeof(RowValues)) + at_once * stride) / 4 : 0};
  }
  RowValues* values(i64 top) const { return Unit::IS_INTEGER ? reinterpret_cast<RowValues*>(room) + top : nullptr; }

  static FloatRows given_to(const Call& call) {
    return {call.data[0], call.plan.layouts[0].row_stride, call.plan.layouts[0].column_stride, call.plan.k};
  }

  // The part's columns are places of the depth, and its first row is number `top` of the block.
  Matrix<int8_t> read(const Plan& plan, const FloatRows& from, const Block& part, i64 top) const {
    int8_t* to = reinterpret_cast<int8_t*>(values(rows));
    plan.quantise(from, part, to, stride, values(top));
    return {to, stride, 1};
  }

 private:
  const i64 rows, at_once, stride;
  float* room;
};

template <class Format>
constexpr bool MAY_HAVE_SCALES = std::is_same_v<Weight, int8_t> && !Format::IS_INTEGER;

// Writes `(weight - zero) * scale`, rounded to an `Element`, in the order in which the weight lies. So its lines here
// are the weight's columns or its rows.
template <class Format>
class ScaledWeight {
  using Native = typename Format::Native;

 public:
  // In words, for a part of so many lines, which are so long.
  static i64 room_for(i64 lines, i64 length) { return MAY_HAVE_SCALES<Format> ? lines * stride_for(length) : 0; }

  // The part's rows are places of the depth.
  static Matrix<Native> read(const Call& call, i64 product, Block part, float* room) {
    ScaledWeight own(call, product);
    if (own.by_columns) part = {part.column, part.columns, part.row, part.rows};
    Native* to = reinterpret_cast<Native*>(room);
    switch (call.plan.types[call.plan.scales[product]].dtype) {
      case Dtype::FLOAT32: own.write<float>(part, to); break;
      case Dtype::BFLOAT16: own.write<bfloat16>(part, to); break;
      default: own.write<float16>(part, to);
    }
    Matrix<Native> lines = {to, stride_for(part.columns), 1};
    return own.by_columns ? lines.transposed() : lines;
  }

 private:
  static constexpr i64 STEP = 2 * LANES;  // the elements that are written at a time

  static i64 stride_for(i64 length) { return round_up(length, 64) + 32; }

  ScaledWeight(const Call& call, i64 product)
      : call(call), product(product), by_columns(call.plan.layouts[1 + product].row_stride == 1) {}

  template <class T>
  Matrix<T> lines_of(i64 tensor) const {
    return by_columns ? matrix_of<T>(call, tensor).transposed() : matrix_of<T>(call, tensor);
  }

  template <class Scale>
  void write(const Block part, Native* to) const {
    static constexpr int8_t NO_ZERO = 0;
    const Plan& plan = call.plan;
    Matrix<int8_t> weight = lines_of<int8_t>(1 + product), zeros = {&NO_ZERO, 0, 0};
    Matrix<Scale> scales = lines_of<Scale>(plan.scales[product]);
    if (plan.zeros[product]) zeros = lines_of<int8_t>(plan.zeros[product]);
    i64 along_k = plan.scale_k ? plan.scale_k : plan.k, along_n = plan.scale_n ? plan.scale_n : plan.n;
    i64 down = by_columns ? along_n : along_k, block = by_columns ? along_k : along_n;
    bool is_even = weight.column_stride == 1 && (block | part.column | part.columns) % STEP == 0;
    for (i64 i = part.row; i < part.row + part.rows; i++, to += stride_for(part.columns)) {
      Line<Scale> line = {weight.from(i, 0), scales.from(i / down, 0), zeros.from(i / down, 0), block};
      is_even ? line.write_even(part.column, part.columns, to) : line.write_any(part.column, part.columns, to);
    }
  }

  template <class Scale>
  struct Line {
    Matrix<int8_t> weight;
    Matrix<Scale> scales;
    Matrix<int8_t> zeros;
    i64 block;

    // No step crosses the end of a block.
    INLINE void write_even(i64 first, i64 count, Native* to) const {
      const int8_t *from = weight.first + first, *zero = zeros.at(0, first / block);
      const Scale* scale = scales.at(0, first / block);
      for (i64 at = 0, left = block - first % block; at < count; at += STEP) {
        Vector factor = repeated(scale);
        auto scaled = [&](i64 k) ALWAYS_INLINE {
          return __builtin_convertvector(load_integers(from + k) - int32_t(*zero), Vector) * factor;
        };
        put(to + at, scaled(at), scaled(at + LANES));
        if ((left -= STEP) == 0) left = block, scale += scales.column_stride, zero += zeros.column_stride;
      }
    }

    // A step may reach into the next block, which then writes over that.
    void write_any(i64 first, i64 count, Native* to) const {
      const i64 end = first + count;
      for (i64 at = first; at < end; at = least(at + STEP, block == 1 ? end : (at / block + 1) * block)) {
        auto scaled = [&](i64 k) ALWAYS_INLINE {
          if (k >= end) return Vector{};
          Vector x = vector_at(weight, k, end);
          if (block == 1) return (x - vector_at(zeros, k, end)) * vector_at(scales, k, end);
          return (x - repeated(zeros.at(0, at / block))) * repeated(scales.at(0, at / block));
        };
        put(to + (at - first), scaled(at), scaled(at + LANES));
      }
    }
  };

  static INLINE void put(Native* to, Vector x, Vector next) {
    if constexpr (!std::is_same_v<Native, Element>) x = as_stored<Element>(x), next = as_stored<Element>(next);
    Format::store_words(reinterpret_cast<float*>(to), x, next);
  }

  template <class T>
  static INLINE Vector vector_at(const Matrix<T>& line, i64 at, i64 end) {
    const T* first = line.at(0, at);
    if (line.column_stride == 1 && at + LANES <= end) return load(first);
    return line.column_stride ? load_some(first, line.column_stride, least(LANES, end - at)) : repeated(first);
  }

  static INLINE Vector repeated(const float* x) { return broadcast(x); }
  static INLINE Vector repeated(const bfloat16* x) { return Vector(Bits{} | uint32_t(x->bits) << 16); }
  static INLINE Vector repeated(const int8_t* x) { return all(*x); }
  static INLINE Vector repeated(const float16* x) {
    Halves same = Halves{} | x->bits;
    return load(reinterpret_cast<const float16*>(&same));
  }

  const Call& call;
  const i64 product;
  const bool by_columns;
};
