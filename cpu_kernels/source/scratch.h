// A thread's working memory. It is kept from call to call, because fresh pages would cost more than a small product.
#pragma once

#include <stdlib.h>

#include <initializer_list>

#include "call.h"

class Scratch {
 public:
  struct Part {
    float** first;
    i64 count;
  };

  ~Scratch() { free(memory); }

  void lay_out(std::initializer_list<Part> wanted) {
    i64 total = LINE;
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

inline Scratch& scratch_of_thread() {
  static thread_local Scratch scratch;
  return scratch;
}

// Each thread makes a `Worker(job, scratch)`, which runs the tasks that it takes. Returns whether all could start.
template <class Worker, class Job, class Tasks>
bool share_out(const Job& job, Tasks& tasks, const fusepass::Threads& torch, i64 threads) {
  bool has_memory = true;
  bool started = on_threads(torch, threads, [&] {
    Worker worker(job, scratch_of_thread());
    if (!scratch_of_thread().is_ready()) return __atomic_store_n(&has_memory, false, __ATOMIC_RELAXED);
    for (typename Tasks::Taken task; tasks.take(task);) worker.run(task);
  });
  return started && has_memory;
}
