// What the units that do the arithmetic have in common.
//
// `Unit::multiply(panel, lines, depth, sums, adds, upcoming)` sums each line times each strip, and with `adds` adds
// that to what `sums` holds. It writes sums for lines up to the next multiple of `Unit::LINES`.
#pragma once

#include <type_traits>

#include "blocking.h"
#include "lookahead.h"
#include "pack.h"

// One vector for each line and strip. Strides count floats.
struct Sums {
  float* first;
  i64 line_stride, strip_stride;

  INLINE float* at(i64 line, i64 strip) const { return first + line * line_stride + strip * strip_stride; }
  INLINE Sums from(i64 line, i64 strip) const { return {at(line, strip), line_stride, strip_stride}; }
};

template <class Unit, class T>
INLINE bool reads_in_place(i64 depth_stride, i64 count, i64 depth) {
  return std::is_same_v<T, typename Unit::Native> && depth_stride == 1 && Unit::ends_evenly(count, depth);
}

// The room for a copy of so many lines, in words.
template <class Unit>
INLINE i64 lines_size(i64 count, i64 depth) {
  return Unit::panel_size(round_up(count, Unit::LINES), depth);
}

template <class Unit, class T>
INLINE Lines lines_of(Matrix<T> x, i64 count, i64 depth, float* room) {
  if (x.index || !reads_in_place<Unit, T>(x.column_stride, count, depth))
    return Unit::copy_lines(x, count, depth, room);
  return {reinterpret_cast<const char*>(x.first), x.row_stride * i64(sizeof(T)), count};
}

// For small products beside the main one. `to` has a row for each of `a`, which is padded to whole vectors.
template <class Unit>
struct SmallProduct {
  static i64 room_for(i64 rows, i64 columns, i64 depth) {
    return Unit::panel_size(columns, depth) + lines_size<Unit>(rows, depth);
  }

  template <class A, class B>
  static void run(Matrix<A> a, Matrix<B> b, i64 rows, i64 columns, i64 depth, float* to, i64 stride, bool adds,
                  float* room) {
    Panel panel = Unit::pack(b.transposed(), columns, depth, Unit::panel_at(room, columns, depth));
    Lines lines = lines_of<Unit>(a, rows, depth, room + Unit::panel_size(columns, depth));
    Upcoming nothing;
    Unit::multiply(panel, lines, depth, {to, stride, LANES}, adds, nothing);
  }
};
