// Checks the inputs that hold places in other tensors, as eager does before it reads there.
#pragma once

#include <stdio.h>

#include "call.h"

// Each returns whether all is well, and otherwise leaves the cause in `message`.
namespace indices {

inline bool check_labels(const i64* labels, const Argument& x, i64 classes, fusepass::Message message) {
  for (i64 i = 0; i < x.rows; i++)
    if (long label = labels[i * x.row_stride]; label < 0 || label >= classes)
      return !snprintf(message, sizeof(fusepass::Message), "Target %ld is out of bounds: there are %ld classes", label,
                       long(classes));
  return true;
}

// Eager's groups would overlap, and it would write some rows twice.
inline bool check_ends(const int32_t* ends, const Argument& x, fusepass::Message message) {
  for (i64 group = 0, start = 0, end; group < x.columns; group++, start = end)
    if ((end = ends[group * x.column_stride]) < start)
      return !snprintf(message, sizeof(fusepass::Message),
                       "the offsets of a grouped product must not be negative, and must not go backwards, as %ld "
                       "after %ld does", long(end), long(start));
  return true;
}

// The copy in `rows` has no negative numbers.
inline bool check_gather(const i64* index, const Argument& x, i64 size, i64* rows, fusepass::Message message) {
  for (i64 i = 0; i < x.columns; i++) {
    long row = index[i * x.column_stride];
    if (row < -size || row >= size)
      return !snprintf(message, sizeof(fusepass::Message), "index %ld is out of bounds for dimension 0 with size %ld",
                       row, long(size));
    rows[i] = row < 0 ? row + size : row;
  }
  return true;
}

}  // namespace indices
