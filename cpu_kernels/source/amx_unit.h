// Multiplies a strip of bf16 on AMX. The sums are fp32, so every epilogue follows as it does after vectors.
#pragma once

#include "amx_instructions.h"
#include "amx_pack.h"
#include "strip.h"

// Asks for memory a little at a time. AMX is so fast that it would otherwise wait for most of it.
class Lookahead {
 public:
  void add(const void* first, i64 rows, i64 row_bytes, i64 bytes) {
    if (count == MOST || rows <= 0 || bytes <= 0) return;
    regions[count++] = {static_cast<const char*>(first), rows, row_bytes, bytes};
    lines += rows * parts(bytes, 64);
  }

  void spread_over(i64 steps) { lines_per_step = steps ? parts(lines, steps) : 0; }

  INLINE void step() {
    for (i64 n = 0; n < lines_per_step && current < count; n++) {
      Region& region = regions[current];
      prefetch(region.first + offset, 1);
      if ((offset += 64) < region.bytes) continue;
      offset = 0, region.first += region.row_bytes, current += --region.rows == 0;
    }
  }

 private:
  static constexpr i64 MOST = 8;
  struct Region {
    const char* first;
    i64 rows, row_bytes, bytes;
  } regions[MOST];
  i64 count = 0, lines = 0, lines_per_step = 0, current = 0, offset = 0;
};

struct AmxUnit {
  // The padding keeps the rows of the sums out of each other's cache sets.
  static constexpr i64 ROWS = 2 * amx::LINES, COLUMNS = 2 * LANES, PADDING = 16;

  AmxUnit() { amx::acquire(); }
  ~AmxUnit() { amx::release(); }

  // The floats that one copied row takes, and one packed column.
  static i64 row_size(i64 depth) { return round_up(depth, amx::DEPTH) / 2; }
  static i64 column_size(i64 depth) { return row_size(depth); }

  void pack_weight(Matrix<Element> weight, i64 depth, i64 columns, float* to) {
    amx::pack<true>({{weight.first, weight.column_stride, weight.row_stride}, nullptr}, columns, depth, to);
  }

  void pack_rows(Rows a, i64 count, i64 depth, float* to) { amx::pack<false>(a, count, depth, to); }

  void multiply(const Call& call, const Strip& strip) {
    Lookahead lookahead = what_follows(call, strip);
    i64 tiles = parts(strip.block.columns, COLUMNS) * call.plan.products;
    lookahead.spread_over(tiles * parts(strip.pass.depth, amx::DEPTH));
    for (i64 j = 0; j < strip.block.columns; j += COLUMNS)
      for (i64 p = 0; p < call.plan.products; p++) multiply_tile(strip, p * strip.width + j, lookahead);
  }

 private:
  // What the epilogue and the next strip will read and write.
  static Lookahead what_follows(const Call& call, const Strip& strip) {
    Lookahead found;
    const Pass& pass = strip.pass;
    const Matrix<Element>& a = strip.source.matrix;
    if (pass.is_last)
      for_each_stream(call, strip.block, [&](const char* first, i64 row_bytes, i64 bytes) {
        found.add(first, strip.block.rows, row_bytes, strip.block.columns * bytes);
      });
    i64 next = least(ROWS, strip.source_rows - ROWS), size = ROWS * row_size(pass.depth);
    if (next <= 0) return found;
    if (!pass.copies_rows) found.add(strip.rows + size, 1, 0, size * sizeof(float));
    else if (strip.source.index) return found;
    else if (a.column_stride == 1) found.add(a.at(ROWS, 0), next, a.row_stride * 2, pass.depth * 2);
    else if (a.row_stride == 1) found.add(a.at(TRANSPOSED_ROWS, 0), pass.depth, a.column_stride * 2, ROWS * 2);
    if (!(pass.is_first && pass.is_last))
      found.add(strip.earlier + ROWS * strip.stride, 1, 0, ROWS * strip.stride * sizeof(float));
    return found;
  }

  // Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weight.
  INLINE static void multiply_tile(const Strip& strip, i64 at, Lookahead& lookahead) {
    using namespace amx;
    i64 stride = strip.stride, lower = LINES * stride, size = column_size(strip.pass.depth);
    const float *earlier = strip.earlier + at, *rows = strip.rows, *panel = strip.packed + at * size;
    if (strip.pass.is_first) {
      zero<0>(), zero<1>(), zero<2>(), zero<3>();
    } else {
      amx::load<0>(earlier, stride), amx::load<1>(earlier + LANES, stride);
      amx::load<2>(earlier + lower, stride), amx::load<3>(earlier + lower + LANES, stride);
    }
    for (i64 k = 0; k < ROWS * size; k += 2 * SIZE) {
      amx::load<4>(rows + k, LANES), load_once<6>(panel + k, LANES), add_product<0, 4, 6>();
      load_once<7>(panel + k + SIZE, LANES), add_product<1, 4, 7>();
      amx::load<5>(rows + k + SIZE, LANES), add_product<2, 5, 6>(), add_product<3, 5, 7>();
      lookahead.step();
    }
    float* sums = strip.sums + at;
    amx::store<0>(sums, stride), amx::store<1>(sums + LANES, stride);
    amx::store<2>(sums + lower, stride), amx::store<3>(sums + lower + LANES, stride);
  }
};
