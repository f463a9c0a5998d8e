// The driver for an epilogue whose products are in memory, and so among its inputs.
#include "blocking.h"
#include "driver.h"

EXPORTED fusepass::Run run;

Status run(const fusepass::Epilogue* epilogue, const fusepass::Threads* torch, const i64* numbers,
           void* const* tensors, fusepass::Message message) {
  return drive(epilogue, torch, numbers, tensors, message, blocking::for_pointwise, [](const Call& call) {
    return on_threads(call, [&](Blocks& blocks) {
      for (Task task; blocks.take(task);) call.plan.finish(call, task, Accumulators{});
    });
  });
}
