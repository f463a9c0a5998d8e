// Asks for memory a little at a time, so that the arithmetic never waits for it.
#pragma once

#include "memory.h"

class Lookahead {
 public:
  Lookahead() = default;

  // Spreads `rows` runs of `bytes` bytes over this many calls of `step`. The memory need not exist.
  Lookahead(const void* first, i64 rows, i64 row_bytes, i64 bytes, i64 steps)
      : next(uintptr_t(first)), end(next + bytes), rows(rows), row_bytes(row_bytes), bytes(bytes),
        per_step(rows > 0 && steps > 0 ? parts(rows * parts(bytes, 64), steps) : 0) {}

  template <bool to_write = false>
  INLINE void step() {
    uintptr_t at = next;
    for (i64 left = per_step; left; left--) {
      to_write ? prefetch_to_write(reinterpret_cast<void*>(at)) : prefetch(reinterpret_cast<void*>(at), 1);
      if ((at += 64) < end) continue;
      if (--rows == 0) per_step = 0, left = 1;
      end += row_bytes, at = end - bytes;
    }
    next = at;
  }

 private:
  uintptr_t next = 0, end = 0;
  i64 rows = 0, row_bytes = 0, bytes = 0, per_step = 0;
};

// What a product fetches as it goes.
struct Upcoming {
  static constexpr i64 MOST_STREAMS = 4, WORDS = 16;

  Lookahead lines;                  // takes a step for each WORDS words of a tile
  Lookahead streams[MOST_STREAMS];  // what the epilogue will read and write; these take one for each tile
  bool is_written[MOST_STREAMS];
  i64 stream_count = 0;

  INLINE void after_tile() {
    for (i64 at = 0; at < stream_count; at++) is_written[at] ? streams[at].step<true>() : streams[at].step();
  }
};
