// What each way to multiply starts from: a block's operands.
#pragma once

#include <type_traits>

#include "call.h"
#include "pack.h"

using Weight = WEIGHT;
// Where both operands are int8, an `Element` is what the side products may be in.
using Left = std::conditional_t<Unit::IS_INTEGER, int8_t, Element>;

template <class T>
Matrix<T> matrix_of(const Call& call, i64 tensor, i64 matrix = 0) {
  const Layout& layout = call.plan.layouts[tensor];
  return {call.row<T>(tensor, 0) + matrix * layout.batch_stride, layout.row_stride, layout.column_stride};
}

struct Operands {
  Matrix<Left> a;  // unless a prologue makes it
  Matrix<Weight> weights[2];

  Operands(const Call& call, const Task& task) : a(matrix_of<Left>(call, 0, task.matrix)) {
    if (call.plan.gather) a.index = call.row<i64>(call.plan.gather, 0);
    a = a.from(task.top, task.first_depth);
    for (i64 p = 0; p < call.plan.products; p++)
      weights[p] = matrix_of<Weight>(call, 1 + p, task.matrix).from(task.first_depth, task.column);
  }
};
