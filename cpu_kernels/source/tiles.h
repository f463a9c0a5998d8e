// The product of many rows. A block of the weight is packed so that it stays in L2, a few rows at a time are
// copied into L1, and a tile of sums stays in registers. Each strip of tiles is finished while it is still in L1.
#pragma once

#include "operands.h"

constexpr i64 TILE_COLUMNS = TILE_VECTORS * LANES;
// The padding keeps the rows out of each other's cache sets.
constexpr i64 ROW_STRIDE = DEEPEST_BLOCK + 16;
// A transposed operand is copied so many rows at a time that it is read in whole cache lines.
constexpr i64 TRANSPOSED_ROWS = 96;
static_assert(TRANSPOSED_ROWS % TILE_ROWS == 0 && TRANSPOSED_ROWS % LANES == 0);

// Memory that is asked for a little at a time, so that the arithmetic never waits for it.
struct Upcoming {
  const void* first;
  i64 bytes_per_step;
};

// Each block of the depth is summed from zero, and then added to `earlier`. That lessens the error of a long sum.
template <int vectors>
NEVER_INLINE void multiply_tile(const float* rows, const float* panel, i64 depth, const float* earlier, float* to,
                                i64 stride, Upcoming upcoming) {
  Vector sums[TILE_ROWS][vectors] = {};
  auto step = [&](i64 k) ALWAYS_INLINE {
    Vector weights[vectors];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load(panel + k * TILE_COLUMNS + v * LANES);
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
      Vector x = all(rows[i * ROW_STRIDE + k]);
      UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = accumulate(sums[i][v], x, weights[v]);
    }
  };
  i64 k = 0;
  for (; k + 4 <= depth; k += 4) {
    prefetch(static_cast<const char*>(upcoming.first) + k * upcoming.bytes_per_step, 1);
    UNROLL for (int next = 0; next < 4; next++) step(k + next);
  }
  for (; k < depth; k++) step(k);
  UNROLL for (int i = 0; i < TILE_ROWS; i++)
    UNROLL for (int v = 0; v < vectors; v++) {
      i64 at = i * stride + v * LANES;
      store(to + at, earlier ? sums[i][v] + load(earlier + at) : sums[i][v]);
    }
}

template <int vectors = TILE_VECTORS, class... Arguments>
INLINE void multiply_columns(i64 columns, Arguments... arguments) {
  if constexpr (vectors > 1)
    if (columns <= (vectors - 1) * LANES) return multiply_columns<vectors - 1>(columns, arguments...);
  multiply_tile<vectors>(arguments...);
}

class Tiles {
 public:
  Tiles(const Call& call, Scratch& scratch)
      : call(call), plan(call.plan), width(round_up(plan.piece_columns, TILE_COLUMNS)), stride(plan.products * width),
        height(round_up(plan.block_rows, TILE_ROWS)), keeps_rows(plan.block_columns > plan.piece_columns) {
    i64 waiting_pieces = plan.depth > plan.block_depth ? parts(plan.block_columns, plan.piece_columns) : 0;
    scratch.lay_out({{&packed, plan.block_depth * stride},
                     {&rows, (keeps_rows ? height : TRANSPOSED_ROWS) * ROW_STRIDE},
                     {&strip, TILE_ROWS * stride},
                     {&waiting, waiting_pieces * height * stride}});
  }

  void run(const Block& block) {
    Operands operands(call, block);
    for (i64 start = 0; start < plan.depth; start += plan.block_depth) {
      i64 depth = least(plan.block_depth, plan.depth - start);
      for (i64 left = 0; left < block.columns; left += plan.piece_columns) {
        Block piece = {block.row, block.rows, block.column + left, least(plan.piece_columns, block.columns - left)};
        for (i64 p = 0; p < plan.products; p++)
          pack(operands.weights[p].from(start, left), depth, piece.columns, packed + p * width * depth);
        Pass pass = {depth, start == 0, start + depth == plan.depth, left == 0};
        through_rows(operands.a.from(0, start), piece, pass, waiting + left / plan.piece_columns * height * stride);
      }
    }
  }

 private:
  struct Pass {
    i64 depth;
    bool is_first, is_last, copies_rows;
  };

  // Into panels of TILE_COLUMNS columns, in the order in which the weight lies in memory.
  static void pack(Matrix<Element> weight, i64 depth, i64 columns, float* to) {
    i64 step = weight.is_transposed() ? depth : 4;
    for (i64 k = 0; k < depth; k += step) {
      if (weight.column_stride == 1)
        for (i64 ahead = k + step; ahead < k + 2 * step; ahead++)
          prefetch(weight.at(ahead, 0), columns * sizeof(Element));
      for (i64 j = 0; j < columns; j += TILE_COLUMNS)
        copy(weight.from(k, j), least(step, depth - k), least(TILE_COLUMNS, columns - j),
             to + j * depth + k * TILE_COLUMNS, TILE_COLUMNS);
    }
  }

  // `kept` holds the sums of the earlier passes.
  void through_rows(Matrix<Element> a, const Block& piece, Pass pass, float* kept) {
    i64 group = a.is_transposed() ? TRANSPOSED_ROWS : TILE_ROWS;
    for (i64 top = 0; top < piece.rows; top += TILE_ROWS, kept += TILE_ROWS * stride) {
      float* copied = rows + (keeps_rows ? top : top % group) * ROW_STRIDE;
      if (pass.copies_rows && top % group == 0)
        copy_padded(a.from(top, 0), least(group, piece.rows - top), pass.depth, copied);
      Block finished = {piece.row + top, least(TILE_ROWS, piece.rows - top), piece.column, piece.columns};
      for (i64 j = 0, tile = 0; j < piece.columns; j += TILE_COLUMNS) {
        if (pass.is_last) prefetch_streams(finished, j);
        for (i64 at = j; at < stride; at += width, tile++) {
          for (i64 i = 0; i < TILE_ROWS && !(pass.is_first && pass.is_last); i++)
            prefetch(kept + i * stride + at, TILE_COLUMNS * sizeof(float));
          // Each tile fetches one of the next strip's rows.
          i64 next = TILE_ROWS + least(tile, TILE_ROWS - 1);
          Upcoming upcoming = {copied + next * ROW_STRIDE, sizeof(float)};
          if (pass.copies_rows && a.column_stride == 1) upcoming = {a.at(top + next, 0), sizeof(Element)};
          multiply_columns(piece.columns - j, copied, packed + at * pass.depth, pass.depth,
                           pass.is_first ? nullptr : kept + at, (pass.is_last ? strip : kept) + at, stride, upcoming);
        }
      }
      if (pass.is_last) plan.finish(call, finished, Sums{{strip, strip + width}, stride});
    }
  }

  // The rows that fill up the last tile are zeros: junk could be subnormal, and so slow.
  static void copy_padded(Matrix<Element> a, i64 count, i64 depth, float* to) {
    copy(a, count, depth, to, ROW_STRIDE);
    for (i64 i = count; i % TILE_ROWS; i++) __builtin_memset(to + i * ROW_STRIDE, 0, depth * sizeof(float));
  }

  INLINE void prefetch_streams(const Block& block, i64 column) const {
    for (i64 tensor = 1 + plan.products; tensor < plan.tensors; tensor++) {
      const Layout& layout = plan.layouts[tensor];
      if (!layout.streamed_bytes) continue;
      const char* first =
          call.data[tensor] + (block.row * layout.row_stride + block.column + column) * layout.streamed_bytes;
      for (i64 i = 0; i < TILE_ROWS; i++)
        prefetch(first + i * layout.row_stride * layout.streamed_bytes, TILE_COLUMNS * layout.streamed_bytes);
    }
  }

  const Call& call;
  const Plan& plan;
  const i64 width, stride;  // of one product's sums, and of both side by side
  const i64 height;
  const bool keeps_rows;  // for the block's later pieces
  float *packed, *rows, *strip, *waiting;
};
