// Cuts a product into blocks that fit the caches and keep every thread busy.
//
// A thread packs the weight's part of its block and copies the rows' part, so a block costs its area and a little
// more along each edge. Of a few even cuts, the one whose slowest thread ends first is taken. How the depth is cut
// fixes the order of every sum, so that depends on neither the threads nor the epilogue.
#pragma once

#include <initializer_list>

#include "call.h"

// What suits the unit that does the arithmetic. The faster that is, the more copying costs beside it.
struct Costs {
  i64 row_multiple, depth_multiple, deepest;  // of a block
  i64 itemsize;                               // of the copies
  // Packing a weight costs as much as this many more rows, and copying rows as this many more columns.
  i64 packing_rows, copying_columns, transposing_columns;
  i64 few_rows;  // with more than these, packing the weight always pays
};

namespace blocking {

constexpr double L2_SHARE = 0.57;  // what a packed block of the weight may take
constexpr i64 WIDEST = 384;        // keeps a row panel of sums near L1
constexpr i64 TALLEST = 1536;
constexpr i64 TALLEST_WITH_SIDE_GEMM = 384;  // whose sums wait for a whole subtile
constexpr i64 KEPT_BYTES = 3 << 20;        // of one thread's copied rows and unfinished sums, which wait in L3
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

// Those of the fewest parts within each limit, and of a few more parts, which may suit the threads better.
struct Cuts {
  i64 sizes[15], count = 0;

  Cuts(i64 size, std::initializer_list<i64> limits, i64 multiple, i64 threads) {
    for (i64 limit : limits)
      for (i64 more : {i64(0), i64(1), threads / 4, threads / 2, threads - 1}) {
        i64 cut = even(size, parts(size, limit) + more, multiple), at = 0;
        while (at < count && sizes[at] != cut) at++;
        if (at == count) sizes[count++] = cut;
      }
  }

  const i64* begin() const { return sizes; }
  const i64* end() const { return sizes + count; }
};

inline Blocking for_tiles(const Plan& plan, const Costs& costs, i64 tile_columns, i64 threads) {
  threads = busy_threads(plan, threads);
  i64 depth = at_most(plan.k, costs.deepest, costs.depth_multiple);
  i64 copy_bytes = costs.itemsize * depth;  // of one row, or of one column
  i64 widest = least(i64(L2_SHARE * plan.l2_bytes) / copy_bytes, WIDEST) / plan.products;
  widest = most(widest / tile_columns, 1) * tile_columns;
  i64 matrices = most(plan.groups, 1), height = parts(plan.batch * plan.m, matrices);
  i64 copying = plan.layouts[0].column_stride == 1 ? costs.copying_columns : costs.transposing_columns;
  i64 waiting_bytes = depth < plan.k ? 4 * plan.products : 0;  // of one unfinished sum

  auto cut = [&](i64 rows, i64 columns) {
    i64 subtile = at_most(columns, widest, tile_columns);
    return Blocking{rows, round_up(columns, subtile), depth, subtile, threads};
  };
  if (threads == 1 && plan.m <= costs.row_multiple && plan.n <= widest)
    return cut(costs.row_multiple, plan.n);

  // A group may have any number of rows, and its weight is packed once if they fit one block.
  Cuts heights = plan.row_ends          ? Cuts(TALLEST / 2, {TALLEST}, TALLEST / 2, 1)
                 : plan.side_gemm_count ? Cuts(height, {TALLEST_WITH_SIDE_GEMM}, costs.row_multiple, threads)
                                        : Cuts(height, {TALLEST, TALLEST / 2}, costs.row_multiple, threads);
  Cuts widths(plan.n, {widest, 2 * widest, 4 * widest}, tile_columns, threads);
  Blocking best = {};
  i64 least_time = INT64_MAX;
  for (i64 rows : heights)
    for (i64 columns : widths) {
      Blocking each = cut(rows, columns);
      bool keeps_rows = each.block_n > each.subtile_n;
      if (keeps_rows && rows * (copy_bytes + waiting_bytes * each.block_n) > KEPT_BYTES) continue;
      i64 count = matrices * parts(height, rows) * parts(plan.n, each.block_n);
      i64 time = parts(count, threads) * (least(rows, height) + costs.packing_rows) *
                 (plan.products * least(each.block_n, plan.n) + copying);
      if (time < least_time) least_time = time, best = each;
    }
  return best;
}

inline Blocking for_few_rows(const Plan& plan, bool reduces_rows, i64 threads) {
  threads = busy_threads(plan, threads);
  // A contiguous column of the weight streams best whole. Contiguous rows add to sums that must stay in L1.
  i64 depth = at_most(plan.k, 4096, 32), height = least(plan.m, SUMMED_ROWS);
  i64 widest = reduces_rows ? least(4096 / height, WIDEST_REDUCED) : 4096 / height;
  i64 across = round_up(parts(plan.n, widest) * plan.batch, threads) / plan.batch;
  i64 columns = even(plan.n, across, 48);
  return {height, columns, depth, columns, threads};
}

inline Blocking for_pointwise(const Plan& plan, bool reduces_rows, i64 threads) {
  threads = most(least(threads, plan.batch * plan.m * plan.n / THREAD_ELEMENTS), 1);
  i64 columns = at_most(plan.n, reduces_rows ? WIDEST_REDUCED : 4096, 16);
  return {SUMMED_ROWS * parts(256, columns), columns, 0, columns, threads};
}

}  // namespace blocking
