// What each way to multiply starts from: a block's operands, and the thread's working memory.
#pragma once

#include <stdlib.h>

#include <initializer_list>

#include "call.h"
#include "pack.h"

using Element = ELEMENT;

struct Operands {
  Matrix<Element> a, weights[2];

  Operands(const Call& call, const Block& block) {
    auto of = [&](i64 tensor) {
      const Layout& layout = call.plan.layouts[tensor];
      const Element* first = call.row<Element>(tensor, 0) + block.row / call.plan.height * layout.batch_stride;
      return Matrix<Element>{first, layout.row_stride, layout.column_stride};
    };
    a = of(0).from(block.row % call.plan.height, 0);
    for (i64 p = 0; p < call.plan.products; p++) weights[p] = of(1 + p).from(0, block.column);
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
