// The driver for the products of one dtype. The header of a `Unit` is included first.
#include "driver.h"
#include "few_rows.h"
#include "tiles.h"

static thread_local Scratch scratch;

// With few rows, reading the weight where it lies beats packing it. Its columns or its rows must be contiguous.
static Kernel choose(const Plan& plan) {
  bool by_columns = true;
  for (i64 p = 1; p <= plan.products; p++) {
    if (plan.layouts[p].row_stride != 1 && plan.layouts[p].column_stride != 1) return TILES;
    by_columns &= plan.layouts[p].row_stride == 1;
  }
  if (plan.kernels != (TILES | FEW_ROWS)) return Kernel(plan.kernels);
  // Each dot product ends in a sum of lanes, which a shallow one cannot make up for.
  i64 few = least(by_columns ? most(plan.k / 12, 2) : 8, Unit::COSTS.few_rows);
  return plan.batch * plan.m / most(plan.groups, 1) <= few ? FEW_ROWS : TILES;
}

template <class Multiplier>
static bool multiply(const Call& call) {
  bool has_memory = true;
  bool started = on_threads(call, [&](Blocks& blocks) {
    Multiplier multiplier(call, scratch);
    if (!scratch.is_ready()) return __atomic_store_n(&has_memory, false, __ATOMIC_RELAXED);
    for (Task task; blocks.take(task);) multiplier.run(task);
  });
  return started && has_memory;
}

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* epilogue, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  Kernel kernel;
  auto block = [&](const Plan& plan, bool reduces_rows, i64 threads) {
    return (kernel = choose(plan)) == TILES ? blocking::for_tiles(plan, Unit::COSTS, Unit::COLUMNS, threads)
                                            : blocking::for_few_rows(plan, reduces_rows, threads);
  };
  return drive(epilogue, torch, numbers, tensors, message, block, [&](const Call& call) {
    return kernel == TILES ? multiply<Tiles<Unit>>(call) : multiply<FewRows>(call);
  });
}
