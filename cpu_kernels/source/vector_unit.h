// Multiplies in vector registers, which hold the sums of a tile: TILE_LINES lines times up to TILE_STRIPS strips.
#pragma once

#include "unit.h"

template <class Format>
struct OnVectors : Format, Packer<Format> {
  static constexpr i64 LINES = TILE_LINES;
  static constexpr Costs COSTS = {12, 24, 8, 5};

  static INLINE bool ends_evenly(i64, i64 depth) { return depth % Format::PER_WORD == 0; }

  static i64 tiles(i64 strips, i64 lines, i64 depth) {
    return parts(strips, TILE_STRIPS) * parts(lines, LINES) * most(parts(depth, CHUNK * Format::PER_WORD), 1);
  }

  // Each chunk of the depth is summed from zero. That lessens the error of a long sum.
  static void multiply(Panel panel, Lines lines, i64 depth, Sums sums, bool adds, Upcoming& upcoming) {
    i64 words = Packer<Format>::words(depth);
    for (i64 j = 0; j < lines.count; j += LINES)
      for (i64 k = 0; k == 0 || k < words; k += CHUNK) {
        Chunk chunk(lines.from(j, k), least(CHUNK, words - k));
        for (i64 strip = 0, width; strip < panel.strips; strip += width) {
          // A tile of one strip is the slowest kind, so the last two tiles share what is left.
          i64 left = panel.strips - strip;
          width = left == TILE_STRIPS + 1 && TILE_STRIPS > 2 ? 2 : least(left, TILE_STRIPS);
          multiply_strips(width, panel.from(strip, k), chunk, sums.from(j, strip), adds || k, upcoming.lines);
          upcoming.after_tile();
        }
      }
  }

 private:
  // Some words of a tile's lines.
  struct Chunk {
    const char* lines[LINES];  // past the edge, the last one is read again
    i64 words;
    uint32_t starts[LINES];  // of the sums, if the format shifts its panel

    INLINE Chunk(Lines from, i64 words) : words(words) {
      UNROLL for (int j = 0; j < LINES; j++) lines[j] = from.first + least(j, from.count - 1) * from.stride;
      if constexpr (Format::IS_SHIFTED)
        UNROLL for (int j = 0; j < LINES; j++) starts[j] = Format::start_of_sum(lines[j], words);
    }
  };

  template <int strips = TILE_STRIPS, class... Arguments>
  static INLINE void multiply_strips(i64 width, Arguments&&... arguments) {
    if constexpr (strips > 1)
      if (width < strips) return multiply_strips<strips - 1>(width, arguments...);
    multiply_tile<strips>(arguments...);
  }

  template <int strips>
  NEVER_INLINE static void multiply_tile(const Panel& panel, const Chunk& chunk, const Sums& to, bool adds,
                                         Lookahead& lookahead) {
    Vector sums[LINES][strips] = {};
    const char* line[LINES];
    const i64 words = chunk.words;
    UNROLL for (int j = 0; j < LINES; j++) {
      line[j] = chunk.lines[j];
      if constexpr (Format::IS_SHIFTED)
        UNROLL for (int v = 0; v < strips; v++) sums[j][v] = broadcast(chunk.starts + j);
    }
    const float* vectors = panel.first;
    auto step = [&, stride = panel.stride](i64 k, int next) ALWAYS_INLINE {
      Vector x[strips];
      UNROLL for (int v = 0; v < strips; v++) x[v] = load(vectors + v * stride + next * LANES);
      UNROLL for (int j = 0; j < LINES; j++) {
        Vector word = broadcast(line[j] + 4 * (k + next));
        UNROLL for (int v = 0; v < strips; v++) sums[j][v] = Format::add_product(sums[j][v], x[v], word);
      }
    };
    i64 k = 0;
    for (; k + 4 <= words; k += 4, vectors += 4 * LANES) {
      if (k % Upcoming::WORDS == 0) lookahead.step();
      UNROLL for (int next = 0; next < 4; next++) step(k, next);
    }
    for (; k < words; k++, vectors += LANES) step(k, 0);
    Sums own = to;  // no store can change this copy
    if (adds)
      UNROLL for (int j = 0; j < LINES; j++)
        UNROLL for (int v = 0; v < strips; v++) sums[j][v] = Format::add_sums(sums[j][v], load(own.at(j, v)));
    UNROLL for (int j = 0; j < LINES; j++)
      UNROLL for (int v = 0; v < strips; v++) store(own.at(j, v), sums[j][v]);
  }
};

using VectorUnit = OnVectors<Floats>;
