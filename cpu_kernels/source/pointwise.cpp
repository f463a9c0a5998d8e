// The driver for an epilogue whose products are in memory, and so among its inputs.
#include "blocking.h"
#include "driver.h"

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* const* epilogues, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  auto finish = [&](const Call& call) {
    Blocks blocks(call);
    return on_threads(*torch, call.plan.threads, [&] {
      for (Task task; blocks.take(task);) call.plan.finish(call, task, Accumulators{});
    });
  };
  return drive(epilogues, torch, numbers, tensors, message, [&](Driver* driver, i64, i64 threads) {
    return driver->run([&](const Plan& plan) { return blocking::for_pointwise(plan, threads); }, finish);
  });
}
