// The product of many rows, which reads the weight where it lies.
//
// A block of rows is packed into a panel that stays in L2, and the weight's columns pass by it as lines. So packing
// costs M x K and not N x K, and no copy of a weight outlives a call. The sums of a subtile, which is a few dozen of
// those columns, come out transposed. They are turned back a strip at a time, and finished while they are in L1.
#pragma once

#include "int8_operands.h"
#include "side_gemm.h"

template <class Unit>
class Tiles {
 public:
  Tiles(const Linked& linked, Scratch& scratch)
      : linked(linked), height(round_up(linked.calls[0].plan.block_m, LANES)), side_gemm(linked.calls[0]),
        quantised(height, LANES, deepest(linked)) {
    const Plan &first = linked.calls[0].plan, &last = linked.calls[linked.count - 1].plan;
    i64 depth = deepest(linked), width = 0, waiting = 0;
    for (const Call& call : linked) {
      const Plan& plan = call.plan;
      width = most(width, plan.subtile_n);
      waiting = most(waiting, plan.products * (plan.k > plan.block_k ? round_up(plan.block_n, plan.subtile_n) : 0));
    }
    bool is_chain = linked.link == CHAIN, fills_panel = is_chain && !Unit::IS_INTEGER;
    scratch.lay_out(
        {{&packed, Unit::panel_size(height, fills_panel ? first.block_k : depth)},
         {&inner, fills_panel ? Unit::panel_size(height, last.k) : is_chain * height * inner_rows().row_stride},
         {&copied, lines_size<Unit>(width, depth)},
         {&scaled, most(ScaledWeight<Unit>::room_for(width, depth), ScaledWeight<Unit>::room_for(depth, width))},
         {&sums, height * most(waiting, 2 * width)},
         {&strip, LANES * 2 * width},
         {&stored, fills_panel ? LANES * width : 0},
         side_gemm.memory(),
         quantised.memory()});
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
  static i64 deepest(const Linked& linked) {
    i64 depth = 0;
    for (const Call& call : linked) depth = most(depth, call.plan.block_k);
    return depth;
  }

  bool feeds_chain(const Call& call) const { return linked.link == CHAIN && &call == linked.calls; }
  bool ends_chain(const Call& call) const { return linked.link == CHAIN && &call != linked.calls; }
  Panel inner_panel(i64 rows) const { return Unit::panel_at(inner, rows, linked.calls[1].plan.k); }

  // A prologue needs whole rows, so before one the inner tensor waits as it is.
  FloatRows inner_rows() const {
    i64 depth = linked.calls[linked.count - 1].plan.k;
    return {inner, round_up(depth, 64) + 32, 1, depth};
  }

  void multiply(const Call& call, const Task& block) {
    const Plan& plan = call.plan;
    Operands operands(call, block);
    i64 size = round_up(block.rows, LANES) * plan.subtile_n;  // of one product's sums
    // An empty group has no depth, and takes one pass that sums nothing.
    for (i64 k = 0; k == 0 || k < block.depth; k += plan.block_k) {
      i64 depth = least(plan.block_k, block.depth - k);
      bool is_last = k + depth == block.depth;
      Panel panel = panel_of(call, operands.a, block, k, depth);
      for (i64 left = 0; left < block.columns; left += plan.subtile_n) {
        Block subtile = {block.row, block.rows, block.column + left, least(plan.subtile_n, block.columns - left)};
        // With several passes, each subtile's sums wait for the next.
        float* own = sums + (block.depth > plan.block_k ? left / plan.subtile_n * plan.products * size : 0);
        Upcoming upcoming;
        if (is_last) fetch_streams(call, subtile, Unit::tiles(panel.strips, subtile.columns, depth), upcoming);
        for (i64 p = 0; p < plan.products; p++) {
          Matrix<Weight> weight = operands.weights[p].from(k, left).transposed();
          Lines lines = lines_for(call, p, weight, {k, depth, subtile.column, subtile.columns});
          upcoming.lines = after(weight, lines, panel.strips, depth);
          Unit::multiply(panel, lines, depth, {own + p * size, LANES, LANES * plan.subtile_n}, k > 0, upcoming);
        }
        if (is_last) finish(call, subtile, own, size);
      }
    }
  }

  Panel panel_of(const Call& call, Matrix<Left> a, const Task& block, i64 k, i64 depth) {
    if (ends_chain(call) && !Unit::IS_INTEGER) return inner_panel(block.rows).from(0, Unit::words(k));
    Panel panel = Unit::panel_at(packed, block.rows, depth);
    // A thread's next task often has the same rows, as a sibling always does.
    bool is_held = block.row == held.row && k == held.k && depth == held.depth && !ends_chain(call);
    held = {ends_chain(call) ? -1 : block.row, k, depth};
    if (is_held) return panel;
    if constexpr (Unit::IS_INTEGER)
      if (call.plan.quantise) {
        FloatRows from = ends_chain(call) ? inner_rows() : QuantisedRows::given_to(call);
        for (i64 top = 0; top < block.rows; top += LANES) {
          Block part = {ends_chain(call) ? top : block.row + top, least(LANES, block.rows - top), k, depth};
          Unit::pack(quantised.read(call.plan, from, part, top), part.rows, depth, panel.from(top / LANES, 0));
        }
        return panel;
      }
    return Unit::pack(a.from(0, k), block.rows, depth, panel);
  }

  // `weight` is the transpose of that part of it.
  Lines lines_for(const Call& call, i64 product, Matrix<Weight> weight, const Block& part) {
    if constexpr (MAY_HAVE_SCALES<Unit>)
      if (call.plan.scales[product]) {
        auto floats = ScaledWeight<Unit>::read(call, product, part, scaled);
        return lines_of<Unit>(floats.transposed(), part.columns, part.rows, copied);
      }
    return lines_of<Unit>(weight, part.columns, part.rows, copied);
  }

  // The part of the weight that comes after these lines. A copy needs a whole subtile at once.
  Lookahead after(Matrix<Weight> weight, Lines lines, i64 strips, i64 depth) const {
    constexpr i64 BYTES = sizeof(Weight);
    i64 steps = Unit::tiles(strips, lines.count, 1) * (Unit::words(depth) / Upcoming::WORDS);
    const Weight* next =
        weight.at(lines.first == reinterpret_cast<const char*>(weight.first) ? Unit::LINES : lines.count, 0);
    if (weight.column_stride == 1) return {next, lines.count, weight.row_stride * BYTES, depth * BYTES, steps};
    return {next, weight.row_stride == 1 ? depth : 0, weight.column_stride * BYTES, lines.count * BYTES, steps};
  }

  void fetch_streams(const Call& call, const Block& subtile, i64 tiles, Upcoming& upcoming) const {
    const Plan& plan = call.plan;
    for (i64 at = 1 + plan.products; at < plan.tensors - feeds_chain(call); at++) {
      i64 stride = plan.layouts[at].row_stride, bytes = plan.layouts[at].streamed_bytes;
      if (!bytes || upcoming.stream_count == Upcoming::MOST_STREAMS) continue;
      upcoming.is_written[upcoming.stream_count] = at >= plan.inputs;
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
      Accumulators found = side_gemm.beside(strip, width, stride, top, quantised.values(top));
      if (!feeds_chain(call)) plan.finish(call, rows, found);
      else if constexpr (Unit::IS_INTEGER)
        finish_into(call, rows, found, inner, inner_rows().row_stride, subtile.row, 0);
      else hand_on(call, rows, found, inner_panel(subtile.rows).from(top / LANES, 0));
    }
  }

  // Past the edge, the last column is read again. Junk could be subnormal, and so slow.
  static INLINE void turn(const float* from, i64 columns, float* to, i64 stride) {
    store_square<true>(
        to, stride, [&](int j) ALWAYS_INLINE { return Unit::as_floats(load(from + least(j, columns - 1) * LANES)); });
  }

  // The epilogue writes its only result to a few rows in L1, and from there it joins the second product's panel.
  void hand_on(const Call& call, const Block& rows, const Accumulators& found, Panel to) {
    finish_into(call, rows, found, stored, call.plan.subtile_n, rows.row, rows.column);
    Matrix<Element> x = {reinterpret_cast<Element*>(stored), call.plan.subtile_n, 1};
    Unit::pack(x, rows.rows, rows.columns, to.from(0, Unit::words(rows.column)));
  }

  // `to` takes the place of the result, from this row and column on.
  static void finish_into(const Call& call, const Block& rows, const Accumulators& found, float* to, i64 stride,
                          i64 row, i64 column) {
    Plan plan = call.plan;
    i64 result = plan.tensors - 1;
    Layout layouts[MOST_CHAINED_TENSORS];
    char* data[MOST_CHAINED_TENSORS];
    for (i64 at = 0; at <= result; at++) layouts[at] = plan.layouts[at], data[at] = call.data[at];
    plan.layouts = layouts, layouts[result].row_stride = stride;
    data[result] = reinterpret_cast<char*>(uintptr_t(to) - (row * stride + column) * itemsize(plan.types[0].dtype));
    plan.finish({plan, data}, rows, found);
  }

  const Linked& linked;
  const i64 height;
  SideProducts<Unit> side_gemm;
  QuantisedRows quantised;
  Unit unit;
  float *packed, *inner = nullptr, *copied, *scaled, *sums, *strip, *stored;
  struct {
    i64 row, k, depth;
  } held = {-1, 0, 0};  // what `packed` holds
};
