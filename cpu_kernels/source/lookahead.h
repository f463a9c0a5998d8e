// Asks for memory a little at a time. Arithmetic in bf16 is so fast that it would otherwise wait for much of it.
#pragma once

#include "operands.h"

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
