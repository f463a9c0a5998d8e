// The driver for attention, in the manner of FlashAttention. The header of a `Unit` is included first.
//
// A task is a block of the queries that share a head of keys. The keys pass by in blocks. For a few rows at a time, the
// scores are made, exponentiated against the largest so far, and multiplied by the values, all in L1. So the memory
// does not grow with the length. Keys and values are the panels, and are packed only as far as some query sees them.
#include "attention.h"

constexpr i64 ROWS = Unit::LINES == 6 ? 24 : Unit::LINES > LANES ? Unit::LINES : LANES;  // whole tiles and vectors
constexpr i64 KEYS = 256, SCORE_STRIDE = KEYS + 16, MOST_QUERIES = 16 * ROWS;

struct Job {
  const Attention& call;
  i64 height, blocks;  // the rows of a task, and how many tasks a head of keys has
};

class Forward {
 public:
  Forward(const Job& job, Scratch& scratch)
      : job(job), call(job.call), width(round_up(call.value_depth, LANES)), scores(call), dropout{call} {
    scratch.lay_out({{&queries, lines_size<Unit>(job.height + LANES, call.depth)},
                     {&keys, Unit::panel_size(KEYS, call.depth)},
                     {&values, Unit::panel_size(call.value_depth, KEYS)},
                     {&tile, ROWS * SCORE_STRIDE},
                     {&sums, job.height * width},
                     {&maxima, job.height},
                     {&totals, job.height}});
    if (scratch.is_ready()) __builtin_memset(tile, 0, ROWS * SCORE_STRIDE * sizeof(float));
  }

  // The last rows come first, because under a causal mask they take longest.
  void run(i64 task) {
    b = task / job.blocks / call.key_heads, key_head = task / job.blocks % call.key_heads;
    top = (job.blocks - 1 - task % job.blocks) * job.height;
    i64 count = least(job.height, call.group() * call.queries - top), size = Unit::line_size(call.depth);
    for_heads(0, count, [&](i64 i, Queries rows) {
      Unit::copy_lines(call.matrix(0, b, rows.head).from(rows.first, 0), rows.count, call.depth, queries + i * size);
    });
    for (i64 i = 0; i < round_up(count, ROWS); i++) maxima[i] = -INF, totals[i] = 0;
    __builtin_memset(sums, 0, round_up(count, ROWS) * width * sizeof(float));
    for (i64 key = 0; key < call.keys; key += KEYS) {
      packed = {key, key};
      for (i64 i = 0; i < count; i += ROWS) attend(i, least(ROWS, count - i), {key, least(key + KEYS, call.keys)});
    }
    for_heads(0, count, [&](i64 i, Queries rows) { write_results(i, rows); });
  }

 private:
  // The task's rows count through the heads of a group. `visit` gets each head's part, and its place among `count`.
  template <class Visit>
  INLINE void for_heads(i64 first, i64 count, Visit visit) const {
    i64 head = key_head * call.group() + (top + first) / call.queries, query = (top + first) % call.queries;
    for (i64 i = 0, taken; i < count; i += taken, head++, query = 0)
      visit(i, Queries{b, head, query, taken = least(count - i, call.queries - query)});
  }

  void attend(i64 first, i64 count, Range block) {
    Range seen = {block.end, block.begin};
    for_heads(first, count, [&](i64, Queries rows) {
      Range own = scores.visible(rows, block);
      if (own.begin < own.end) seen = {least(seen.begin, own.begin), most(seen.end, own.end)};
    });
    i64 columns = seen.end - seen.begin, skipped = seen.begin - block.begin;
    if (columns <= 0) return;
    pack_up_to(seen.end);
    Upcoming nothing;
    Panel panel = Unit::panel_at(keys, skipped + columns, call.depth).from(skipped / LANES, 0);
    Lines lines = {reinterpret_cast<char*>(queries), 4 * Unit::line_size(call.depth), first + count};
    Unit::multiply(panel, lines.from(first, 0), call.depth, {tile, SCORE_STRIDE, LANES}, false, nothing);
    for_heads(first, count,
              [&](i64 i, Queries rows) { scores.finish(rows, seen, tile + i * SCORE_STRIDE, SCORE_STRIDE); });
    soften(first, count, seen);
    panel = Unit::panel_at(values, call.value_depth, KEYS).from(0, Unit::words(skipped));
    lines = {reinterpret_cast<char*>(tile), 4 * SCORE_STRIDE, count};
    Unit::multiply(panel, lines, columns, {sums + first * width, width, LANES}, true, nothing);
  }

  void pack_up_to(i64 end) {
    i64 done = packed.end - packed.begin, count = end - packed.end;
    if (count <= 0) return;
    Unit::pack(call.matrix(1, b, key_head).from(packed.end, 0), count, call.depth,
               Unit::panel_at(keys, KEYS, call.depth).from(done / LANES, 0));
    Unit::pack(call.matrix(call.tensor(VALUES), b, key_head).from(packed.end, 0).transposed(), call.value_depth, count,
               Unit::panel_at(values, call.value_depth, KEYS).from(0, Unit::words(done)));
    packed.end = end;
  }

  // Replaces the scores by their exponentials, as words, and moves the earlier sums to the new maximum.
  void soften(i64 first, i64 count, Range seen) {
    i64 columns = round_up(seen.end - seen.begin, KEY_STEP);
    float shifts[ROWS] = {}, factors[ROWS];
    for (i64 i = 0; i < count; i++) shifts[i] = largest(tile + i * SCORE_STRIDE, columns);
    for (i64 i = 0; i < count; i += LANES) {
      Vector before = load(maxima + first + i), now = steps::maximum(before, load(shifts + i));
      Vector shift = now == -INF ? all(0) : now;
      store(maxima + first + i, now), store(shifts + i, shift), store(factors + i, steps::exp(before - shift));
    }
    for_heads(first, count, [&](i64 start, Queries rows) {
      for (i64 i = start; i < start + rows.count; i++) {
        float *row = tile + i * SCORE_STRIDE, *own = sums + (first + i) * width;
        i64 offset = dropout.offset(rows, i - start, seen.begin);
        float total = dropout.probability ? exponentiate<true>(row, columns, shifts[i], offset)
                                          : exponentiate<false>(row, columns, shifts[i], offset);
        if (totals[first + i] != 0)
          for (i64 j = 0; j < width; j += LANES) store(own + j, load(own + j) * factors[i]);
        totals[first + i] = totals[first + i] * factors[i] + total;
      }
    });
  }

  // It drops a NaN, which still reaches the row's total.
  static INLINE float largest(const float* row, i64 columns) {
    auto larger = [](Vector x, Vector top) ALWAYS_INLINE { return x > top ? x : top; };
    Vector even = all(-INF), odd = even;
    for (i64 j = 0; j < columns; j += 2 * LANES)
      even = larger(load(row + j), even), odd = larger(load(row + j + LANES), odd);
    return across_lanes(larger(even, odd), larger);
  }

  template <bool drops>
  INLINE float exponentiate(float* row, i64 columns, float shift, i64 offset) const {
    Vector total = {};
    for (i64 j = 0; j < columns; j += 2 * LANES) {
      Vector x = exp_of_difference(load(row + j) - shift), y = exp_of_difference(load(row + j + LANES) - shift);
      total += x + y;
      if constexpr (drops) x *= dropout.factors(offset + j), y *= dropout.factors(offset + j + LANES);
      Unit::store_words(row + j / Unit::PER_WORD, x, y);
    }
    return sum_of_lanes(total);
  }

  void write_results(i64 first, Queries rows) const {
    for (i64 i = 0; i < rows.count; i++) {
      float total = totals[first + i], factor = total != 0 ? 1 / total : call.empty_is_zero ? 0 : NOT_A_NUMBER;
      store_row(call.result(OUTPUT, b, rows.head, rows.first + i), sums + (first + i) * width, call.value_depth,
                factor);
    }
    for (i64 i = 0; i < rows.count; i += LANES) {
      i64 count = least(LANES, rows.count - i);
      float found[LANES];
      Vector total = load_some(totals + first + i, 1, count);
      store(found, total == 0 ? total : load_some(maxima + first + i, 1, count) + steps::log(total));
      for (i64 j = 0; j < count; j++) *call.result<float>(LOGSUMEXP, b, rows.head, rows.first + i + j) = found[j];
    }
  }

  const Job& job;
  const Attention& call;
  const i64 width;  // of a row of sums
  Scores scores;
  Dropout dropout;
  Unit unit;
  float *queries, *keys, *values, *tile, *sums, *maxima, *totals;
  i64 b, key_head, top;
  Range packed;  // the keys that the panels hold
};

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* const* epilogues, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  Attention call(**epilogues, numbers, tensors);
  uint32_t threads = 1;
  if (torch->count(&threads)) return lacking(message);
  i64 heads = call.batch * call.key_heads, rows = heads ? call.group() * call.queries : 0;
  if (rows == 0) return fusepass::DONE;
  // Each task packs the keys anew, so rows are split only as far as it takes to share them evenly.
  i64 shares = heads % threads && heads < 4 * threads ? parts(4 * threads, heads) : 1;
  i64 height = blocking::even(rows, most(parts(rows, MOST_QUERIES), shares), ROWS);
  Job job = {call, height, parts(rows, height)};
  Counter tasks = {heads * job.blocks};
  return share_out<Forward>(job, tasks, *torch, call.busy_threads(threads, tasks.count)) ? fusepass::DONE
                                                                                         : lacking(message);
}
