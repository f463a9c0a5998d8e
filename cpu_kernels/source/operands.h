// What each way to multiply starts from: a block's operands, and the thread's working memory.
#pragma once

#include <stdlib.h>

#include <initializer_list>

#include "call.h"
#include "pack.h"

using Element = ELEMENT;

template <class T>
Matrix<T> matrix_of(const Call& call, i64 tensor, i64 matrix = 0) {
  const Layout& layout = call.plan.layouts[tensor];
  return {call.row<T>(tensor, 0) + matrix * layout.batch_stride, layout.row_stride, layout.column_stride};
}

// Rows of the left operand. With an index, they are those that it names.
struct Rows {
  Matrix<Element> matrix;
  const i64* index;

  INLINE Rows from(i64 row, i64 column) const {
    return index ? Rows{matrix.from(0, column), index + row} : Rows{matrix.from(row, column), nullptr};
  }

  INLINE const Element* at(i64 row) const { return matrix.at(index ? index[row] : row, 0); }

  void copy_to(float* to, i64 stride, i64 count, i64 depth) const {
    if (!index) return copy(matrix, count, depth, to, stride);
    for (i64 i = 0; i < count; i++) copy_rows(matrix.from(index[i], 0), 1, depth, to + i * stride, stride);
  }
};

struct Operands {
  Rows a;
  Matrix<Element> weights[2];

  Operands(const Call& call, const Task& task) {
    const i64* index = call.plan.gather ? call.row<i64>(call.plan.gather, 0) : nullptr;
    a = Rows{matrix_of<Element>(call, 0, task.matrix), index}.from(task.top, task.first_depth);
    for (i64 p = 0; p < call.plan.products; p++)
      weights[p] = matrix_of<Element>(call, 1 + p, task.matrix).from(task.first_depth, task.column);
  }
};

// A thread keeps its own from call to call, because fresh pages would cost a small product more than its work.
class Scratch {
 public:
  struct Part {
    float** first;
    i64 count;
  };

  ~Scratch() { free(memory); }

  void lay_out(std::initializer_list<Part> wanted) {
    i64 total = 0;
    for (Part part : wanted) total += round_up(part.count, LINE);
    if (total > capacity) {
      free(memory);
      memory = static_cast<float*>(aligned_alloc(LINE * sizeof(float), total * sizeof(float)));
      capacity = memory ? total : 0;
    }
    float* next = memory;
    for (Part part : wanted) {
      *part.first = next;
      if (next) next += round_up(part.count, LINE);
    }
  }

  bool is_ready() const { return memory; }

 private:
  static constexpr i64 LINE = 16;
  float* memory = nullptr;
  i64 capacity = 0;
};
