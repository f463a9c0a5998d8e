// The product of many rows, which reads the weight where it lies.
//
// A block of rows is packed into a panel that stays in L2, and the weight's columns pass by it as lines. So packing
// costs M x K and not N x K, and no copy of a weight outlives a call. The sums of a subtile, which is a few dozen of
// those columns, come out transposed. They are turned back a strip at a time, and finished while they are in L1.
#pragma once

#include "side_gemm.h"

template <class Unit>
class Tiles {
 public:
  Tiles(const Linked& linked, Scratch& scratch) : linked(linked), side_gemm(linked.calls[0]) {
    const Plan &first = linked.calls[0].plan, &last = linked.calls[linked.count - 1].plan;
    i64 depth = 0, width = 0, waiting = 0, height = round_up(first.block_m, LANES);
    for (const Call& call : linked) {
      const Plan& plan = call.plan;
      depth = most(depth, plan.block_k), width = most(width, plan.subtile_n);
      waiting = most(waiting, plan.products * (plan.k > plan.block_k ? round_up(plan.block_n, plan.subtile_n) : 0));
    }
    bool is_chain = linked.link == CHAIN;
    scratch.lay_out({{&packed, Unit::panel_size(height, is_chain ? first.block_k : depth)},
                     {&inner, is_chain ? Unit::panel_size(height, last.k) : 0},
                     {&copied, lines_size<Unit>(width, depth)},
                     {&sums, height * most(waiting, 2 * width)},
                     {&strip, LANES * 2 * width},
                     {&stored, is_chain ? LANES * width : 0},
                     side_gemm.memory()});
  }

  // The task is one of the first call's. Each other call has the same rows, and the same share of its own columns.
  void run(Task task) {
    i64 share = task.column / linked.calls[0].plan.block_n;
    for (const Call& call : linked) {
      task.column = share * call.plan.block_n, task.columns = least(call.plan.block_n, call.plan.n - task.column);
      if (&call != linked.calls) task.depth = call.plan.k;
      if (task.columns > 0) multiply(call, task);
    }
  }

 private:
  bool feeds_chain(const Call& call) const { return linked.link == CHAIN && &call == linked.calls; }
  bool ends_chain(const Call& call) const { return linked.link == CHAIN && &call != linked.calls; }
  Panel inner_panel(i64 rows) const { return Unit::panel_at(inner, rows, linked.calls[1].plan.k); }

  void multiply(const Call& call, const Task& block) {
    const Plan& plan = call.plan;
    Operands operands(call, block);
    i64 size = round_up(block.rows, LANES) * plan.subtile_n;  // of one product's sums
    // An empty group has no depth, and takes one pass that sums nothing.
    for (i64 k = 0; k == 0 || k < block.depth; k += plan.block_k) {
      i64 depth = least(plan.block_k, block.depth - k);
      bool is_last = k + depth == block.depth;
      Panel panel =
          ends_chain(call) ? inner_panel(block.rows).from(0, Unit::words(k)) : pack(operands.a, block, k, depth);
      for (i64 left = 0; left < block.columns; left += plan.subtile_n) {
        Block subtile = {block.row, block.rows, block.column + left, least(plan.subtile_n, block.columns - left)};
        // With several passes, each subtile's sums wait for the next.
        float* own = sums + (block.depth > plan.block_k ? left / plan.subtile_n * plan.products * size : 0);
        Upcoming upcoming;
        if (is_last) fetch_streams(call, subtile, Unit::tiles(panel.strips, subtile.columns, depth), upcoming);
        for (i64 p = 0; p < plan.products; p++) {
          Matrix<Weight> weight = operands.weights[p].from(k, left).transposed();
          Lines lines = lines_of<Unit>(weight, subtile.columns, depth, copied);
          upcoming.lines = after(weight, lines, panel.strips, depth);
          Unit::multiply(panel, lines, depth, {own + p * size, LANES, LANES * plan.subtile_n}, k > 0, upcoming);
        }
        if (is_last) finish(call, subtile, own, size);
      }
    }
  }

  // A thread's next task often has the same rows, as a sibling always does.
  Panel pack(Matrix<Element> a, const Task& block, i64 k, i64 depth) {
    Panel panel = Unit::panel_at(packed, block.rows, depth);
    if (block.row != held.row || k != held.k || depth != held.depth) Unit::pack(a.from(0, k), block.rows, depth, panel);
    held = {block.row, k, depth};
    return panel;
  }

  // The part of the weight that comes after these lines. A copy needs a whole subtile at once.
  Lookahead after(Matrix<Weight> weight, Lines lines, i64 strips, i64 depth) const {
    constexpr i64 BYTES = sizeof(Weight);
    i64 steps = Unit::tiles(strips, lines.count, 1) * (Unit::words(depth) / Upcoming::WORDS);
    const Weight* next = weight.at(lines.first == reinterpret_cast<char*>(copied) ? lines.count : Unit::LINES, 0);
    if (weight.column_stride == 1) return {next, lines.count, weight.row_stride * BYTES, depth * BYTES, steps};
    return {next, weight.row_stride == 1 ? depth : 0, weight.column_stride * BYTES, lines.count * BYTES, steps};
  }

  void fetch_streams(const Call& call, const Block& subtile, i64 tiles, Upcoming& upcoming) const {
    const Plan& plan = call.plan;
    for (i64 at = 1 + plan.products; at < plan.tensors - feeds_chain(call); at++) {
      i64 stride = plan.layouts[at].row_stride, bytes = plan.layouts[at].streamed_bytes;
      if (bytes && upcoming.stream_count < Upcoming::MOST_STREAMS)
        upcoming.streams[upcoming.stream_count++] = {call.data[at] + (subtile.row * stride + subtile.column) * bytes,
                                                     subtile.rows, stride * bytes, subtile.columns * bytes,
                                                     tiles * plan.products};
    }
  }

  void finish(const Call& call, const Block& subtile, const float* own, i64 size) {
    const Plan& plan = call.plan;
    i64 width = plan.subtile_n, stride = plan.products * width;
    side_gemm.multiply(subtile);
    for (i64 top = 0; top < subtile.rows; top += LANES) {
      for (i64 p = 0; p < plan.products; p++)
        for (i64 j = 0; j < subtile.columns; j += LANES)
          turn(own + p * size + top * width + j * LANES, subtile.columns - j, strip + p * width + j, stride);
      Block rows = {subtile.row + top, least(LANES, subtile.rows - top), subtile.column, subtile.columns};
      Accumulators found = side_gemm.beside(strip, width, stride, top);
      if (feeds_chain(call)) hand_on(call, rows, found, inner_panel(subtile.rows).from(top / LANES, 0));
      else plan.finish(call, rows, found);
    }
  }

  // Past the edge, the last column is read again. Junk could be subnormal, and so slow.
  static INLINE void turn(const float* from, i64 columns, float* to, i64 stride) {
    store_square<true>(to, stride, [&](int j) ALWAYS_INLINE { return load(from + least(j, columns - 1) * LANES); });
  }

  // The epilogue writes its only result to a few rows in L1, and from there it joins the second product's panel.
  void hand_on(const Call& call, const Block& rows, const Accumulators& found, Panel to) {
    Plan plan = call.plan;
    i64 result = plan.tensors - 1;
    Layout layouts[MOST_CHAINED_TENSORS];
    char* data[MOST_CHAINED_TENSORS];
    for (i64 at = 0; at <= result; at++) layouts[at] = plan.layouts[at], data[at] = call.data[at];
    plan.layouts = layouts, layouts[result].row_stride = plan.subtile_n;
    data[result] =
        reinterpret_cast<char*>(uintptr_t(stored) - (rows.row * plan.subtile_n + rows.column) * sizeof(Element));
    plan.finish({plan, data}, rows, found);
    Matrix<Element> x = {reinterpret_cast<Element*>(stored), plan.subtile_n, 1};
    Unit::pack(x, rows.rows, rows.columns, to.from(0, Unit::words(rows.column)));
  }

  const Linked& linked;
  SideProducts<Unit> side_gemm;
  Unit unit;
  float *packed, *inner, *copied, *sums, *strip, *stored;
  struct {
    i64 row, k, depth;
  } held = {-1, 0, 0};  // what `packed` holds
};
