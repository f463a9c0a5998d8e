// Cuts a product into blocks that fit the caches and keep every thread busy.
//
// A thread packs the rows of its block and reads the weight's part, so a block costs its area and a little more along
// each edge. Of a few even cuts, the one whose slowest thread ends first is taken. The depth is cut only between
// chunks, so no blocking changes the order of a sum.
#pragma once

#include "call.h"

// What suits the unit that does the arithmetic. The faster that is, the more moving data costs beside it.
struct Costs {
  // Reading or copying the weight costs as much as so many more rows, and packing rows as so many more columns.
  i64 reading_rows, copying_rows, packing_columns;
  i64 few_rows;  // with more than these, `tiles` is faster
};

namespace blocking {

constexpr double L2_SHARE = 0.57;  // what the packed rows may take
constexpr i64 TALLEST = 384, SUBTILE = LANES == 8 ? 96 : 64;
constexpr i64 REDUCED_SUBTILE = 384;  // each leaves partial results, so these are wider
constexpr i64 CHUNKS_IN_PLACE = 4;    // of the depth, in one pass
constexpr i64 WAITING_BYTES = 2 << 20;  // of one thread's unfinished sums, which wait in L3
// With less for each, threads cost more to wake than they save.
constexpr i64 THREAD_MULTIPLICATIONS = 1 << 17, THREAD_ELEMENTS = 1 << 14;

// The size of each of `count` parts.
inline i64 even(i64 size, i64 count, i64 multiple) { return round_up(parts(most(size, 1), most(count, 1)), multiple); }

inline i64 at_most(i64 size, i64 largest, i64 multiple) {
  return size <= multiple ? multiple : even(size, parts(size, most(largest / multiple, 1) * multiple), multiple);
}

inline i64 busy_threads(const Plan& plan, i64 threads) {
  // Few rows wait for the weight, as if there were more of them.
  double work = double(plan.batch * most(plan.m, 4)) * (plan.products * plan.n) * (plan.k + 16);
  return work >= threads * THREAD_MULTIPLICATIONS ? threads : most(work / THREAD_MULTIPLICATIONS, 1);
}

// The rows whose packed words fit their share of L2.
inline i64 fitting_rows(const Plan& plan, i64 words) { return i64(L2_SHARE * plan.l2_bytes) / (4 * most(words, 1)); }

struct Product {
  const Plan* plan;
  Costs costs;
  i64 per_word, lines;  // the elements of a word, and the lines of a tile
  bool copies;          // whether the weight cannot be read in place

  // A copy is paid for by the rows of one block, so it gets shallow passes, which leave room for many rows.
  i64 block_k() const {
    i64 chunk = CHUNK * per_word;
    return plan->k <= chunk ? most(plan->k, 1)
                            : least(plan->k, at_most(plan->k, copies ? chunk : CHUNKS_IN_PLACE * chunk, chunk));
  }

  i64 words() const { return parts(block_k(), per_word); }
  i64 subtile_n() const { return plan->reduces_rows ? REDUCED_SUBTILE : SUBTILE; }

  i64 block_n(i64 across) const {
    return even(plan->n, across,
                plan->reduces_rows               ? REDUCED_SUBTILE
                : lines % LANES && LANES % lines ? 24
                                                 : most(lines, LANES));
  }

  Blocking cut(i64 rows, i64 across, i64 threads) const {
    return {rows, block_n(across), block_k(), subtile_n(), threads};
  }
};

// Siblings share their rows, and each is cut into as many parts.
inline void for_siblings(const Product* products, i64 count, i64 threads, Blocking* found) {
  const Product& first = products[0];
  const Plan& plan = *first.plan;
  threads = busy_threads(plan, threads);
  i64 multiple = plan.sums_columns ? SUMMED_ROWS : LANES, words = 0, widest = 0;
  for (i64 at = 0; at < count; at++)
    words = most(words, products[at].words()),
    widest = most(widest, products[at].plan->products * products[at].plan->n);
  i64 tallest = most(least(fitting_rows(plan, words + plan.products * first.subtile_n()), TALLEST) / SUMMED_ROWS, 1) *
                SUMMED_ROWS;
  i64 matrices = most(plan.groups, 1), height = parts(plan.batch * plan.m, matrices);
  i64 weight_rows = first.copies ? first.costs.copying_rows : first.costs.reading_rows;

  i64 least_time = INT64_MAX, best_rows = 0, best_across = 0;
  i64 extra[] = {0, 1, threads / 4, threads / 2, threads - 1};
  for (i64 more_down : extra) {
    // A group may have any number of rows, and its weight is read once if they fit one block.
    i64 rows = plan.row_ends ? tallest : even(height, parts(height, tallest) + more_down, multiple);
    i64 fewest = plan.k > CHUNK * first.per_word ? parts(4 * rows * widest, WAITING_BYTES) : 1;
    for (i64 more_across : extra) {
      i64 across = parts(plan.n, first.block_n(fewest + more_across)), columns = first.costs.packing_columns;
      for (i64 at = 0; at < count; at++)
        columns += products[at].plan->products * least(products[at].block_n(across), products[at].plan->n);
      i64 turns = parts(matrices * parts(height, rows) * across, threads);
      i64 time = turns * (least(rows, round_up(height, LANES)) + weight_rows) * columns;
      if (time < least_time) least_time = time, best_rows = rows, best_across = across;
      if (threads == 1) break;
    }
    if (threads == 1) break;
  }
  // The first call's blocks stand for all, so the others must have no more.
  best_across = parts(plan.n, first.block_n(best_across));
  for (i64 at = 0; at < count; at++) found[at] = products[at].cut(best_rows, best_across, threads);
}

inline Blocking for_tiles(const Product& product, i64 threads) {
  Blocking found;
  return for_siblings(&product, 1, threads, &found), found;
}

// One thread takes some rows through both products. That pays only if the inner tensor would leave the cache, and if
// each weight still meets enough rows for each time that it is read.
inline bool for_chain(const Product* products, i64 threads, Blocking* found) {
  const Plan &first = *products[0].plan, &second = *products[1].plan;
  i64 inner = parts(second.k, second.quantise ? 4 / itemsize(second.types[0].dtype) : products[1].per_word);
  i64 rows = least(fitting_rows(first, inner), TALLEST) / SUMMED_ROWS * SUMMED_ROWS;
  bool pays = rows >= (products[0].copies || products[1].copies ? 4 : 2) * SUMMED_ROWS && first.m >= 4 * threads * rows;
  if (!pays && first.link != FORCED_CHAIN) return false;
  rows = even(first.m, round_up(parts(first.m, most(rows, SUMMED_ROWS)), threads), LANES);
  for (i64 at = 0; at < 2; at++) found[at] = products[at].cut(rows, 1, threads);
  return true;
}

inline Blocking for_few_rows(const Plan& plan, i64 threads) {
  threads = busy_threads(plan, threads);
  // A contiguous column of the weight streams best whole. Contiguous rows add to sums that must stay in L1.
  i64 depth = at_most(plan.k, 4096, 32), height = least(plan.m, SUMMED_ROWS);
  i64 widest = plan.reduces_rows ? least(4096 / height, WIDEST_REDUCED) : 4096 / height;
  i64 across = round_up(parts(plan.n, widest) * plan.batch, threads) / plan.batch;
  i64 columns = even(plan.n, across, 48);
  return {height, columns, depth, columns, threads};
}

inline Blocking for_pointwise(const Plan& plan, i64 threads) {
  threads = most(least(threads, plan.batch * plan.m * plan.n / THREAD_ELEMENTS), 1);
  i64 columns = at_most(plan.n, plan.reduces_rows ? WIDEST_REDUCED : 4096, 16);
  return {SUMMED_ROWS * parts(256, columns), columns, 0, columns, threads};
}

}  // namespace blocking
