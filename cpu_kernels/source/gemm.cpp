// The driver for the products of one dtype. The header of a `Unit` is included first.
#include "driver.h"
#include "few_rows.h"
#include "tiles.h"

// `few-rows` needs a weight whose columns or whose rows are contiguous, and for integers its columns.
static Kernel choose(const Plan& plan) {
  bool by_columns = true;
  for (i64 p = 1; p <= plan.products; p++) {
    if (plan.layouts[p].row_stride != 1 && plan.layouts[p].column_stride != 1) return TILES;
    by_columns &= plan.layouts[p].row_stride == 1;
  }
  if (Unit::IS_INTEGER && !by_columns) return TILES;
  if (plan.kernels != (TILES | FEW_ROWS)) return Kernel(plan.kernels);
  // Each dot product ends in a sum of lanes, which a shallow one cannot make up for.
  // `tiles` has to widen a whole int8 weight for them first.
  i64 at_most = Unit::COSTS.few_rows * (MAY_HAVE_SCALES<Unit> && !plan.scales[0] ? 2 : 1);
  i64 few = by_columns ? least(most(plan.k / 48, 2), at_most) : 8;
  return plan.batch * plan.m / most(plan.groups, 1) <= few ? FEW_ROWS : TILES;
}

static blocking::Product described(const Plan& plan) {
  bool copies = false;
  for (i64 p = 1; p <= plan.products; p++)
    copies |= !reads_in_place<Unit, Weight>(plan.layouts[p].row_stride, Unit::LINES, plan.k);
  Costs costs = Unit::COSTS;
  if (plan.quantise) costs.packing_columns += 48;
  return {&plan, costs, Unit::PER_WORD, Unit::LINES, copies};
}

static bool multiply(const Linked& linked, const fusepass::Threads& torch) {
  Blocks blocks(linked.calls[0]);
  return share_out<Tiles<Unit>>(linked, blocks, torch, linked.calls[0].plan.threads);
}

static bool run_alone(Driver& driver, const fusepass::Threads& torch, i64 threads) {
  if (choose(driver.plan) == TILES)
    return driver.run([&](const Plan& plan) { return blocking::for_tiles(described(plan), threads); },
                      [&](const Call& call) { return multiply({&call, 1, ALONE}, torch); });
  return driver.run([&](const Plan& plan) { return blocking::for_few_rows(plan, threads); }, [&](const Call& call) {
    Blocks blocks(call);
    return share_out<FewRows>(call, blocks, torch, call.plan.threads);
  });
}

// Returns whether the calls should run as one, in which case they have their blockings.
static bool link(Driver* drivers, i64 count, i64 threads) {
  blocking::Product products[fusepass::MOST_LINKED];
  Blocking found[fusepass::MOST_LINKED];
  for (i64 at = 0; at < count; at++) {
    if (drivers[at].is_empty() || choose(drivers[at].plan) != TILES) return false;
    products[at] = described(drivers[at].plan);
  }
  if (drivers->plan.link == SIBLINGS) blocking::for_siblings(products, count, threads, found);
  else if (!blocking::for_chain(products, threads, found)) return false;
  for (i64 at = 0; at < count; at++) drivers[at].begin(found[at]);  // linked calls have no reductions
  return true;
}

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* const* epilogues, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  return drive(epilogues, torch, numbers, tensors, message, [&](Driver* drivers, i64 count, i64 threads) {
    if (count > 1 && link(drivers, count, threads)) {
      static_assert(fusepass::MOST_LINKED == 4);
      Call calls[] = {drivers[0].call(), drivers[1].call(), drivers[2].call(), drivers[3].call()};
      return multiply({calls, count, drivers->plan.link == SIBLINGS ? SIBLINGS : CHAIN}, *torch);
    }
    for (i64 at = 0; at < count; at++)
      if (!run_alone(drivers[at], *torch, threads)) return false;
    return true;
  });
}
