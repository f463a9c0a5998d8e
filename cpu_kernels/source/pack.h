// Copies part of an operand into the order in which the arithmetic reads it, and into its format of words.
//
// One operand of a product is a panel, and the other is lines. A panel holds its lines in strips of LANES, each
// transposed, so that one vector has the same word of all the lines of a strip. Lines are read a word at a time, which
// is broadcast. So they need no copy if their depth is contiguous and has the right dtype.
#pragma once

#include "words.h"

template <class T>
struct Matrix {
  const T* first;
  i64 row_stride, column_stride;
  const i64* index = nullptr;  // if there is one, the rows are those that it names

  INLINE const T* at(i64 row, i64 column) const {
    return first + (index ? index[row] : row) * row_stride + column * column_stride;
  }

  INLINE Matrix from(i64 row, i64 column) const {
    if (index) return {first + column * column_stride, row_stride, column_stride, index + row};
    return {at(row, column), row_stride, column_stride};
  }

  INLINE Matrix transposed() const { return {first, column_stride, row_stride}; }
  INLINE bool is_transposed() const { return row_stride == 1 && column_stride != 1 && !index; }
};

struct Panel {
  float* first;
  i64 stride, strips;  // the strips lie `stride` words apart

  INLINE Panel from(i64 strip, i64 word) const {
    return {first + strip * stride + word * LANES, stride, strips - strip};
  }
};

struct Lines {
  const char* first;
  i64 stride, count;  // the lines lie `stride` bytes apart

  INLINE Lines from(i64 line, i64 word) const { return {first + line * stride + 4 * word, stride, count - line}; }
};

// One stage of a transposition. The first two stay within groups of four lanes, as x86's cheap shuffles do.
template <int size, int upper>
struct Exchange {
  static constexpr int lane(int i) {
    if (size == 1) return (i & ~3) + 2 * upper + (i >> 1 & 1) + (i & 1) * LANES;
    return (i & ~size) + size * upper + (i & size ? LANES : 0);
  }
};

// Afterwards column j is in square[column_at(j)].
template <int size = 1>
INLINE void transpose(Vector (&square)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i & size) continue;
    Vector a = square[i], b = square[i + size];
    square[i] = shuffle<Exchange<size, 0>>(a, b);
    square[i + size] = shuffle<Exchange<size, 1>>(a, b);
  }
  if constexpr (2 * size < LANES) transpose<2 * size>(square);
}

constexpr int column_at(int j) { return (j & ~3) | (j & 1) << 1 | (j >> 1 & 1); }

// Stores LANES vectors `stride` apart: `vector(i)`, or with `transposes` the columns of the square that those make.
template <bool transposes, class Make>
INLINE void store_square(float* to, i64 stride, Make vector) {
  Vector square[LANES];
  UNROLL for (int i = 0; i < LANES; i++) square[i] = vector(i);
  if constexpr (transposes) transpose(square);
  UNROLL for (int i = 0; i < LANES; i++) store(to + i * stride, square[transposes ? column_at(i) : i]);
}

// Each matrix here has a row for each line. Copies are made in squares of LANES lines and LANES words. Zeros fill up
// the depth, and what fills up the lines is never used.
template <class Format>
struct Packer {
  static constexpr i64 DEPTH = LANES * Format::PER_WORD;  // of a square

  static INLINE i64 words(i64 depth) { return parts(depth, Format::PER_WORD); }

  // In words. The padding keeps neighbours out of each other's cache sets.
  static INLINE i64 line_size(i64 depth) { return round_up(words(depth), 32) + 16; }
  static INLINE i64 panel_size(i64 count, i64 depth) { return round_up(count, LANES) * line_size(depth); }

  static INLINE Panel panel_at(float* memory, i64 count, i64 depth) {
    return {memory, LANES * line_size(depth), parts(count, LANES)};
  }

  template <class T>
  static Panel pack(Matrix<T> x, i64 count, i64 depth, Panel to) {
    copy<true>(x, count, depth, to.first, to.stride, LANES);
    return {to.first, to.stride, parts(count, LANES)};
  }

  // `to` needs as much room as a panel.
  template <class T>
  static Lines copy_lines(Matrix<T> x, i64 count, i64 depth, float* to) {
    i64 size = line_size(depth);
    if (x.column_stride != 1) copy<false>(x, count, depth, to, LANES * size, size);
    else for (i64 i = 0; i < count; i++) copy_line(x.at(i, 0), depth, to + i * size);
    return {reinterpret_cast<char*>(to), 4 * size, count};
  }

  // For the end of a line, of which only `count` elements may be read.
  template <class T>
  static INLINE Vector along_some(const T* first, i64 count) {
    T rest[DEPTH] = {};
    __builtin_memcpy(rest, first, count * sizeof(T));
    return Format::along(rest);
  }

 private:
  template <bool is_panel>
  static INLINE Vector placed(Vector words) {
    return is_panel ? Format::in_panel(words) : words;
  }

  template <class T>
  static INLINE void copy_line(const T* line, i64 depth, float* to) {
    i64 k = 0;
    for (; k + DEPTH <= depth; k += DEPTH, to += LANES) store(to, Format::along(line + k));
    if (k < depth) store(to, along_some(line + k, depth - k));
  }

  // It reads x in the order in which that lies in memory.
  template <bool is_panel, class T>
  static void copy(Matrix<T> x, i64 count, i64 depth, float* to, i64 strip_stride, i64 stride) {
    auto copy_at = [&](i64 top, i64 k) ALWAYS_INLINE {
      float* place = to + top / LANES * strip_stride + k / Format::PER_WORD * (is_panel ? LANES : 1);
      copy_square<is_panel>(x.from(top, k), count - top, depth - k, place, stride);
    };
    if (x.is_transposed())
      for (i64 k = 0; k < depth; k += DEPTH)
        for (i64 top = 0; top < count; top += LANES) copy_at(top, k);
    else
      for (i64 top = 0; top < count; top += LANES)
        for (i64 k = 0; k < depth; k += DEPTH) copy_at(top, k);
  }

  template <bool is_panel, class T>
  static INLINE void copy_square(const Matrix<T>& x, i64 count, i64 depth, float* to, i64 stride) {
    if (depth >= DEPTH && x.column_stride == 1 && count >= LANES && !x.index)
      by_lines<is_panel>(x.first, x.row_stride, to, stride);
    else if (depth >= DEPTH && x.is_transposed() && count >= LANES)
      by_words<is_panel>(x.first, x.column_stride, to, stride);
    else
      copy_edge<is_panel>(x, least(count, LANES), least(depth, DEPTH), to, stride);
  }

  template <bool is_panel, class T>
  NEVER_INLINE static void by_lines(const T* first, i64 line_stride, float* to, i64 stride) {
    store_square<is_panel>(to, stride, [&](int i) ALWAYS_INLINE {
      prefetch(first + (i + LANES) * line_stride, DEPTH * sizeof(T));
      return placed<is_panel>(Format::along(first + i * line_stride));
    });
  }

  template <bool is_panel, class T>
  NEVER_INLINE static void by_words(const T* first, i64 depth_stride, float* to, i64 stride) {
    store_square<!is_panel>(to, stride, [&](int i) ALWAYS_INLINE {
      for (i64 k = 0; k < Format::PER_WORD; k++) prefetch(first + (DEPTH + i * Format::PER_WORD + k) * depth_stride, 1);
      return placed<is_panel>(Format::across(first + i * Format::PER_WORD * depth_stride, depth_stride));
    });
  }

  // Also for rows that are gathered, and where neither stride is one.
  template <bool is_panel, class T>
  NEVER_INLINE static void copy_edge(const Matrix<T>& x, i64 count, i64 depth, float* to, i64 stride) {
    T whole[LANES * DEPTH] = {};
    if (x.is_transposed()) {
      for (i64 k = 0; k < depth; k++) copy_some<LANES>(whole + k * LANES, x.at(0, k), 1, count);
      return by_words<is_panel>(whole, LANES, to, stride);
    }
    for (i64 i = 0; i < count; i++) copy_some<DEPTH>(whole + i * DEPTH, x.at(i, 0), x.column_stride, depth);
    by_lines<is_panel>(whole, DEPTH, to, stride);
  }

  template <i64 usual, class T>
  static INLINE void copy_some(T* to, const T* from, i64 stride, i64 count) {
    if (stride == 1 && count == usual) __builtin_memcpy(to, from, usual * sizeof(T));
    else if (stride == 1) __builtin_memcpy(to, from, count * sizeof(T));
    else for (i64 i = 0; i < count; i++) to[i] = from[i * stride];
  }
};
