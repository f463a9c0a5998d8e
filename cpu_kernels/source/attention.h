// What attention's forward and backward share: their arguments, the scores, and which of those are masked.
//
// A generated epilogue turns the products of queries and keys into scores, so a scale, a mask, a bias or a soft cap
// needs no code here. Its side inputs have a matrix for each batch and head.
#pragma once

#include "driver.h"
#include "random.h"
#include "scratch.h"
#include "unit.h"

// attention.py writes this struct, and then the `Strides` of each tensor.
struct Shape {
  i64 batch, heads, key_heads, queries, keys, depth, value_depth;
  i64 is_causal, empty_is_zero;  // the second says whether a row that sees no key gives zeros, and not NaN
  i64 mask, hiding;              // the input that can hide keys, or 0; if it is bool, the value that does
  i64 dropout, scale;            // the bits of two floats
};

struct Strides {
  i64 batch, head, row, column;
};

// The tensors are the queries, the keys, the side inputs, and then these.
enum Other { VALUES, SEED, OUTPUT, LOGSUMEXP, GRAD, GRAD_QUERIES, GRAD_KEYS, GRAD_VALUES };

constexpr i64 KEY_STEP = 32;  // keys are skipped so many at a time, which is whole squares in any format
constexpr i64 MOST_SCORE_TENSORS = 19;

struct Range {
  i64 begin, end;
};

struct Attention : Shape {
  const fusepass::Epilogue& epilogue;
  const Strides* strides;
  void* const* tensors;

  Attention(const fusepass::Epilogue& epilogue, const i64* numbers, void* const* tensors)
      : Shape(read<Shape>(numbers)), epilogue(epilogue),
        strides(reinterpret_cast<const Strides*>(numbers + sizeof(Shape) / sizeof(i64))), tensors(tensors) {}

  i64 group() const { return heads / key_heads; }  // how many heads of queries share one of keys
  i64 tensor(Other other) const { return epilogue.input_count + other; }

  template <class T = Element>
  Matrix<T> matrix(i64 at, i64 b, i64 head) const {
    const Strides& own = strides[at];
    return {static_cast<T*>(tensors[at]) + b * own.batch + head * own.head, own.row, own.column};
  }

  // A result's columns are contiguous.
  template <class T = Element>
  T* result(Other other, i64 b, i64 head, i64 row) const {
    return const_cast<T*>(matrix<T>(tensor(other), b, head).at(row, 0));
  }

  i64 busy_threads(i64 threads, i64 tasks) const {
    double work = double(batch * heads) * most(queries, 8) * keys * (depth + value_depth + 32);
    return most(least(least(threads, tasks), i64(work / blocking::THREAD_MULTIPLICATIONS)), 1);
  }
};

// Some consecutive queries of one head.
struct Queries {
  i64 b, head, first, count;
};

class Scores {
 public:
  explicit Scores(const Attention& call) : call(call), result(call.epilogue.input_count) {
    plan.layouts = layouts;
    for (i64 at = 2; at < result; at++) layouts[at] = {call.strides[at].row, call.strides[at].column, 0, 1, 0};
  }

  // The part of `keys` from the first to the last that any of these queries may see.
  Range visible(Queries rows, Range keys) const {
    if (call.is_causal) keys.end = least(keys.end, round_up(rows.first + rows.count, KEY_STEP));
    if (!call.mask) return keys;
    while (keys.begin < keys.end && is_hidden(rows, keys.begin, least(KEY_STEP, keys.end - keys.begin)))
      keys.begin += KEY_STEP;
    for (i64 last; keys.begin < keys.end; keys.end = last) {
      last = (keys.end - 1) / KEY_STEP * KEY_STEP;
      if (!is_hidden(rows, last, keys.end - last)) break;
    }
    return keys;
  }

  // Turns products into scores, in place. Up to a whole step, a row ends in -inf.
  void finish(Queries rows, Range keys, float* scores, i64 stride) {
    i64 width = keys.end - keys.begin;
    for (i64 at = 2; at < result; at++) data[at] = side(at, rows, keys.begin);
    data[result] = reinterpret_cast<char*>(scores), layouts[result] = {stride, 1, 0, 1, 0};
    // With no side input to read past its end, the last vector may as well be whole.
    call.epilogue.finish({plan, data}, {0, rows.count, 0, result > 2 ? width : round_up(width, LANES)},
                         {{scores}, stride});
    for (i64 i = 0; i < rows.count; i++, scores += stride) {
      i64 seen = call.is_causal ? most(least(rows.first + i + 1 - keys.begin, width), 0) : width;
      for (i64 j = seen / LANES * LANES; j < round_up(width, KEY_STEP); j += LANES)
        store(scores + j, lane_numbers() < int32_t(seen - j) ? load(scores + j) : all(-INF));
    }
  }

 private:
  char* side(i64 at, Queries rows, i64 key) const {
    const Strides& own = call.strides[at];
    i64 offset = rows.b * own.batch + rows.head * own.head + rows.first * own.row + key * own.column;
    return static_cast<char*>(call.tensors[at]) + offset * itemsize(call.epilogue.inputs[at].dtype);
  }

  bool is_hidden(Queries rows, i64 key, i64 count) const {
    switch (call.epilogue.inputs[call.mask].dtype) {
      case Dtype::BOOL: return all_are<bool>(call.hiding, rows, key, count);
      case Dtype::BFLOAT16: return all_are<bfloat16>(-INF, rows, key, count);
      case Dtype::FLOAT16: return all_are<float16>(-INF, rows, key, count);
      default: return all_are<float>(-INF, rows, key, count);
    }
  }

  template <class T>
  bool all_are(float value, Queries rows, i64 key, i64 count) const {
    const Strides& own = call.strides[call.mask];
    const T* row = reinterpret_cast<T*>(side(call.mask, rows, key));
    Mask differs = {};
    for (i64 i = 0; i < (own.row ? rows.count : 1); i++, row += own.row) {
      for (i64 j = 0; j < count; j += LANES) {
        bool is_whole = own.column == 1 && j + LANES <= count;
        auto x = is_whole ? load(row + j) : load_some(row + j * own.column, own.column, least(LANES, count - j));
        differs |= (steps::to_f32(x) != value) & (lane_numbers() < int32_t(count - j));
      }
      if (differs[0]) return false;  // most steps are visible, and show it at once
    }
    return sum_of_lanes(steps::to_f32(differs)) == 0;
  }

  const Attention& call;
  const i64 result;  // the number of the epilogue's output
  Plan plan = {};
  Layout layouts[MOST_SCORE_TENSORS];
  char* data[MOST_SCORE_TENSORS];
};

// On the probabilities, with the mask that Inductor would draw for them.
struct Dropout {
  const Attention& call;
  const float probability = read<float>(&call.dropout), scale = probability ? 1 / (1 - double(probability)) : 1;
  const i64 seed = probability ? *static_cast<i64*>(call.tensors[call.tensor(SEED)]) : 0;

  i64 offset(Queries rows, i64 i, i64 key) const {
    return ((rows.b * call.heads + rows.head) * call.queries + rows.first + i) * call.keys + key;
  }

  INLINE Vector factors(i64 first) const { return uniform(seed, first) > probability ? all(scale) : all(0); }
};

// Of x <= 0, or a little above. A 16-bit result needs fewer terms.
INLINE Vector exp_of_difference(Vector x) { return steps::bounded_exp<sizeof(Element) == 2>(x); }

// Writes `factor` times a row of sums.
INLINE void store_row(Element* to, const float* sums, i64 count, float factor) {
  i64 j = 0;
  for (; j + LANES <= count; j += LANES) store(to + j, load(sums + j) * factor);
  if (j < count) store_some(to + j, load(sums + j) * factor, count - j);
}

// Hands out the numbers below `count`, each once.
struct Counter {
  using Taken = i64;
  const i64 count;
  alignas(64) i64 taken = 0;

  bool take(i64& number) { return (number = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < count; }
};
