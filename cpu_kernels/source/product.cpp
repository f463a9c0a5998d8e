// The products of one dtype. Every epilogue shares them, and is called through `Plan::finish`.
// The header of a `Unit` is included first.
#include "few_rows.h"
#include "tiles.h"

enum Method { TILES, FEW_ROWS };

static thread_local Scratch scratch;

template <class Multiplier>
static bool run(const Call& call) {
  bool has_memory = true;
  bool started = on_threads(call, [&](Blocks& blocks) {
    Multiplier multiplier(call, scratch);
    if (!scratch.is_ready()) return __atomic_store_n(&has_memory, false, __ATOMIC_RELAXED);
    for (Task task; blocks.take(task);) multiplier.run(task);
  });
  return started && has_memory;
}

EXPORTED bool product(const Plan* plan, char* const* data) {
  Call call{*plan, data};
  return plan->method == TILES ? run<Tiles<Unit>>(call) : run<FewRows>(call);
}
