// Multiplies bf16 or int8 on AMX. A register holds 16 words of 16 lines, 16 words of a strip, or the sums of both.
#pragma once

#include "amx_instructions.h"
#include "unit.h"

template <class Format>
struct OnAmx : Format, Packer<Format> {
  using Packer<Format>::DEPTH, Packer<Format>::words;
  static constexpr i64 LINES = 32;
  static constexpr Costs COSTS = {48, 100, 50, 5};

  OnAmx() { amx::acquire(); }
  ~OnAmx() { amx::release(); }

  // Registers are loaded whole, and only a copy has room past its edges.
  static INLINE bool ends_evenly(i64 count, i64 depth) { return count % LINES == 0 && depth % DEPTH == 0; }

  static i64 tiles(i64 strips, i64 lines, i64 depth) {
    return parts(strips, 2) * parts(lines, LINES) * most(parts(words(depth), HALF_CHUNK), 1);
  }

  static void multiply(Panel panel, Lines lines, i64 depth, Sums sums, bool adds, Upcoming& upcoming) {
    for (i64 j = 0; j < lines.count; j += LINES)
      for (i64 k = 0; k == 0 || k < words(depth); k += HALF_CHUNK)
        for (i64 strip = 0; strip < panel.strips; strip += 2) {
          auto tile = panel.strips - strip > 1 ? multiply_tile<true> : multiply_tile<false>;
          tile(panel.from(strip, k), lines.from(j, k), least(HALF_CHUNK, words(depth) - k), sums.from(j, strip),
               adds || k, upcoming.lines);
          upcoming.after_tile();
        }
  }

 private:
  static constexpr i64 HALF_CHUNK = CHUNK / 2;  // so many words of a tile's lines stay in L1

  // Registers 0 to 3 hold the sums, 4 and 5 the lines, and 6 and 7 the strips.
  template <bool two_strips>
  static void multiply_tile(Panel panel, Lines lines, i64 words, Sums sums, bool adds, Lookahead& lookahead) {
    using amx::add_product, amx::load_once, amx::zero;
    constexpr bool INT8 = Format::IS_INTEGER;
    i64 stride = 4 * sums.line_stride;
    if (adds) {
      amx::load<0>(sums.at(0, 0), stride), amx::load<2>(sums.at(16, 0), stride);
      if (two_strips) amx::load<1>(sums.at(0, 1), stride), amx::load<3>(sums.at(16, 1), stride);
    } else {
      zero<0>(), zero<1>(), zero<2>(), zero<3>();
    }
    for (i64 k = 0; k < words; k += 16) {
      amx::load<4>(lines.from(0, k).first, lines.stride), load_once<6>(panel.from(0, k).first, 64);
      add_product<INT8, 0, 4, 6>();
      if (two_strips) load_once<7>(panel.from(1, k).first, 64), add_product<INT8, 1, 4, 7>();
      amx::load<5>(lines.from(16, k).first, lines.stride), add_product<INT8, 2, 5, 6>();
      if (two_strips) add_product<INT8, 3, 5, 7>();
      lookahead.step();
    }
    amx::store<0>(sums.at(0, 0), stride), amx::store<2>(sums.at(16, 0), stride);
    if (two_strips) amx::store<1>(sums.at(0, 1), stride), amx::store<3>(sums.at(16, 1), stride);
  }
};
