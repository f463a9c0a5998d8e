// What a generated epilogue reads and writes. Each of these objects serves one row of a block.
#pragma once

// On x86, GCC interleaves independent steps only when asked to.
#ifndef __clang__
#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=off")
#endif

#include "call.h"
#include "fast_steps.h"
#include "random.h"

struct Row {
  const Call& call;
  i64 index, column;

  template <class T>
  INLINE T* of(i64 tensor) const {
    return call.row<T>(tensor, index);
  }

  // A row reduction leaves one number for each row and each subtile of the columns.
  INLINE float& partial(i64 tensor) const { return call.row<float>(tensor, column / call.plan.subtile_n)[index]; }
};

// One vector's columns, counted from the block's first. The last of a row may have only `count`.
template <bool whole>
struct Place {
  i64 column, count;

  template <class T>
  INLINE auto get(const T* row) const {
    return whole ? load(row + column) : load_some(row + column, 1, count);
  }

  template <class T, class Value>
  INLINE void put(T* row, Value x) const {
    whole ? store(row + column, x) : store_some(row + column, x, count);
  }

  // The lanes past the edge hold junk, which no reduction may see.
  INLINE Vector inside(Vector x, float other) const {
    return whole ? x : lane_numbers() < int32_t(count) ? x : all(other);
  }
};

// `compute` returns a function that writes its results. A long chain of steps would leave the CPU waiting, so
// several vectors are computed before any is written, and the compiler can interleave them.
template <class Compute>
INLINE void along_row(i64 columns, Compute compute) {
  i64 column = 0;
  auto at = [&](int vector) ALWAYS_INLINE { return compute(Place<true>{column + vector * LANES, LANES}); };
  for (; column + 4 * LANES <= columns; column += 4 * LANES) {
    auto first = at(0), second = at(1), third = at(2), fourth = at(3);
    first(), second(), third(), fourth();
  }
  for (; column + LANES <= columns; column += LANES) at(0)();
  if (column < columns) compute(Place<false>{column, columns - column})();
}

struct Product {
  const float* sums;

  template <class At>
  INLINE Vector operator()(At at) const {
    return load(sums + at.column);
  }
};

struct RowValue {
  Vector value;

  template <class At>
  INLINE Vector operator()(At) const {
    return value;
  }
};

enum Spacing { REPEATED, ADJACENT, STRIDED };

template <class T, Spacing spacing, bool grouped = false>
struct Input {
  const T* first;
  i64 stride;
  decltype(load(first)) repeated = {};

  INLINE Input(const Row& row, i64 tensor) : stride(row.call.plan.layouts[tensor].column_stride) {
    i64 index = grouped ? row.index / row.call.plan.layouts[tensor].group_rows : row.index;
    first = row.call.row<T>(tensor, index) + row.column * stride;
    if constexpr (spacing == REPEATED) repeated = load_some(first, 0, 1)[0] - repeated;
  }

  template <class At>
  INLINE auto operator()(At at) const {
    if constexpr (spacing == REPEATED) return repeated;
    else if constexpr (spacing == ADJACENT) return at.get(first);
    else return load_some(first + at.column * stride, stride, at.count);
  }
};

struct Labels {
  i64 column;

  INLINE Labels(const Row& row, i64 tensor) : column(*row.of<i64>(tensor) - row.column) {}

  template <class At>
  INLINE Mask operator()(At at) const {
    i64 lane = column - at.column;
    return lane_numbers() == (lane >= 0 && lane < LANES ? int32_t(lane) : -1);
  }
};

struct Uniform {
  i64 seed, first;

  INLINE Uniform(const Row& row, i64 tensor)
      : seed(*row.call.row<i64>(tensor, 0)), first(row.index * row.call.plan.n + row.column) {}

  template <class At>
  INLINE Vector operator()(At at) const {
    return uniform(seed, first + at.column);
  }
};

template <class T>
struct Store {
  T* first;

  INLINE Store(const Row& row, i64 tensor) : first(row.of<T>(tensor) + row.column) {}

  template <class At, class Value>
  INLINE void put(At at, Value x) {
    at.put(first, x);
  }
};

// One of two results that take every other column of a tensor.
template <class T>
struct InterleavedStore {
  T* first;

  INLINE InterleavedStore(const Row& row, i64 tensor) : first(row.of<T>(tensor) + 2 * row.column) {}

  template <class At, class Value>
  INLINE void put(At at, Value x) {
    T rounded[LANES];
    store(rounded, x);
    for (i64 i = 0; i < at.count; i++) first[2 * (at.column + i)] = rounded[i];
  }
};

// Adds to the zeroed partial sums of every SUMMED_ROWS rows. Those all lie in one block.
struct ColumnSum {
  float* first;

  INLINE ColumnSum(const Row& row, i64 tensor) {
    i64 height = row.call.plan.m;
    i64 part = row.index / height * parts(height, SUMMED_ROWS) + row.index % height / SUMMED_ROWS;
    first = row.call.row<float>(tensor, part) + row.column;
  }

  template <class At>
  INLINE void put(At at, Vector x) {
    at.put(first, at.get(first) + x);
  }
};

struct RowSum {
  float& result;
  Vector sum = {};

  INLINE RowSum(const Row& row, i64 tensor) : result(row.partial(tensor)) {}

  template <class At>
  INLINE void put(At at, Vector x) {
    sum += at.inside(x, 0);
  }

  INLINE void finish() { result = sum_of_lanes(sum); }
};

// It writes the next output too, which is the rowsumexp.
struct RowMax {
  float &result, &total;
  Vector top = all(-INF), values[WIDEST_REDUCED / LANES];
  float shift;

  INLINE RowMax(const Row& row, i64 tensor) : result(row.partial(tensor)), total(row.partial(tensor + 1)) {}

  template <class At>
  INLINE void put(At at, Vector x) {
    x = values[at.column / LANES] = at.inside(x, -INF);
    top = x > top ? x : top;
  }

  INLINE void finish(i64 columns) {
    float maximum = across_lanes(top, [](Vector a, Vector b) ALWAYS_INLINE { return a > b ? a : b; });
    shift = __builtin_isinf(maximum) ? 0 : maximum;  // a block may be all -inf, where its row is not
    Vector sum = {};
    along_row(round_up(columns, LANES), [&](auto at) ALWAYS_INLINE {
      return [&, x = steps::exp(values[at.column / LANES] - shift)]() ALWAYS_INLINE { sum += x; };
    });
    total = sum_of_lanes(sum);
    result = total == total ? maximum : total;  // comparing drops a NaN, and PyTorch's maximum keeps it
  }
};
