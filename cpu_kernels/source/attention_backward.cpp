// The driver for attention's gradients. The header of a `Unit` is included first.
//
// A task is one head, so no two threads add to one number, and the results are deterministic. The probabilities of a
// block come again from the forward's logsumexp. The scores must be a scale times the product, plus any mask. Each head
// of queries gets its own gradients of the keys and values, which the caller sums over a group.
#include "attention.h"

constexpr i64 QUERIES = 192, KEYS = 128, SCORE_STRIDE = KEYS + 16;

class Backward {
 public:
  Backward(const Attention& call, Scratch& scratch)
      : call(call), width(round_up(call.depth, LANES)), value_width(round_up(call.value_depth, LANES)), scores(call),
        dropout{call} {
    i64 longest = most(most(width, value_width), QUERIES), rows = call.queries + Unit::LINES;
    scratch.lay_out({{&room, Product::room_for(QUERIES, longest, longest)},
                     {&weights, QUERIES * SCORE_STRIDE},
                     {&slopes, QUERIES * SCORE_STRIDE},
                     {&grad_queries, rows * width},
                     {&grad_keys, round_up(KEYS, Unit::LINES) * width},
                     {&grad_values, round_up(KEYS, Unit::LINES) * value_width},
                     {&means, rows}});
  }

  void run(i64 task) {
    b = task / call.heads, head = task % call.heads;
    find_means();
    __builtin_memset(grad_queries, 0, (call.queries + Unit::LINES) * width * sizeof(float));
    for (i64 key = 0; key < call.keys; key += KEYS) {
      Range block = {key, least(key + KEYS, call.keys)};
      __builtin_memset(grad_keys, 0, round_up(KEYS, Unit::LINES) * width * sizeof(float));
      __builtin_memset(grad_values, 0, round_up(KEYS, Unit::LINES) * value_width * sizeof(float));
      for (i64 query = call.is_causal ? key : 0; query < call.queries; query += QUERIES) {
        Queries rows = {b, head, query, least(QUERIES, call.queries - query)};
        if (Range seen = scores.visible(rows, block); seen.begin < seen.end) add(rows, block);
      }
      write(GRAD_KEYS, block, grad_keys, width, call.depth, read<float>(&call.scale));
      write(GRAD_VALUES, block, grad_values, value_width, call.value_depth, 1);
    }
    write(GRAD_QUERIES, {0, call.queries}, grad_queries, width, call.depth, read<float>(&call.scale));
  }

 private:
  using Product = SmallProduct<Unit>;

  // The mean of a row's gradients under its probabilities, which equals its output times that output's gradient.
  void find_means() {
    Matrix<Element> output = call.matrix(call.tensor(OUTPUT), b, head), grad = call.matrix(call.tensor(GRAD), b, head);
    auto part = [&](Matrix<Element> x, i64 i, i64 j) ALWAYS_INLINE {
      i64 count = least(LANES, call.value_depth - j);
      return count == LANES && x.column_stride == 1 ? load(x.at(i, j)) : load_some(x.at(i, j), x.column_stride, count);
    };
    for (i64 i = 0; i < call.queries; i++) {
      Vector sum = {};
      for (i64 j = 0; j < call.value_depth; j += LANES) sum = fma(part(output, i, j), part(grad, i, j), sum);
      means[i] = sum_of_lanes(sum);
    }
  }

  void add(Queries rows, Range seen) {
    i64 m = rows.count, n = seen.end - seen.begin, key_head = head / call.group();
    Matrix<Element> q = call.matrix(0, b, head).from(rows.first, 0),
                    k = call.matrix(1, b, key_head).from(seen.begin, 0);
    Matrix<Element> v = call.matrix(call.tensor(VALUES), b, key_head).from(seen.begin, 0);
    Matrix<Element> grad = call.matrix(call.tensor(GRAD), b, head).from(rows.first, 0);
    Product::run(q, k.transposed(), m, n, call.depth, weights, SCORE_STRIDE, false, room);
    Product::run(grad, v.transposed(), m, n, call.value_depth, slopes, SCORE_STRIDE, false, room);
    scores.finish(rows, seen, weights, SCORE_STRIDE);
    dropout.probability ? differentiate<true>(rows, seen) : differentiate<false>(rows, seen);
    Matrix<Unit::Native> p = as_words(weights), ds = as_words(slopes);
    Product::run(p.transposed(), grad, n, call.value_depth, m, grad_values, value_width, true, room);
    Product::run(ds.transposed(), q, n, call.depth, m, grad_keys, width, true, room);
    // Sums are written for whole tiles of lines. Those past `m` belong to no query, because blocks hold whole tiles.
    Product::run(ds, k, m, call.depth, n, grad_queries + rows.first * width, width, true, room);
  }

  static Matrix<Unit::Native> as_words(const float* tile) {
    return {reinterpret_cast<const Unit::Native*>(tile), SCORE_STRIDE * Unit::PER_WORD, 1};
  }

  // Leaves the probabilities after dropout in `weights`, and the gradients of the scores in `slopes`, both as words.
  template <bool drops>
  void differentiate(Queries rows, Range seen) {
    Matrix<float> logsumexp = call.matrix<float>(call.tensor(LOGSUMEXP), b, head);
    for (i64 i = 0; i < rows.count; i++) {
      float *weight = weights + i * SCORE_STRIDE, *slope = slopes + i * SCORE_STRIDE;
      float shift = *logsumexp.at(rows.first + i, 0), mean = means[rows.first + i];
      i64 offset = dropout.offset(rows, i, seen.begin);
      for (i64 j = 0; j < seen.end - seen.begin; j += 2 * LANES) {
        Vector p[2], ds[2];
        UNROLL for (int half = 0; half < 2; half++) {
          i64 at = j + half * LANES;
          Vector factor = drops ? dropout.factors(offset + at) : all(1);
          Vector probability = exp_of_difference(load(weight + at) - shift);
          p[half] = probability * factor, ds[half] = probability * (load(slope + at) * factor - mean);
        }
        Unit::store_words(weight + j / Unit::PER_WORD, p[0], p[1]);
        Unit::store_words(slope + j / Unit::PER_WORD, ds[0], ds[1]);
      }
    }
  }

  void write(Other result, Range rows, const float* sums, i64 stride, i64 count, float factor) const {
    for (i64 i = rows.begin; i < rows.end; i++, sums += stride)
      store_row(call.result(result, b, head, i), sums, count, factor);
  }

  const Attention& call;
  const i64 width, value_width;
  Scores scores;
  Dropout dropout;
  Unit unit;
  float *room, *weights, *slopes, *grad_queries, *grad_keys, *grad_values, *means;
  i64 b, head;
};

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* const* epilogues, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  Attention call(**epilogues, numbers, tensors);
  uint32_t threads = 1;
  Counter tasks = {call.batch * call.heads};
  bool ran =
      !torch->count(&threads) && share_out<Backward>(call, tasks, *torch, call.busy_threads(threads, tasks.count));
  return ran ? fusepass::DONE : lacking(message);
}
