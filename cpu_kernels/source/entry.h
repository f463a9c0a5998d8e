// How a kernel is called: from Inductor's Python, from a package, and from the eager op.
//
// A kernel is libraries of two kinds. The driver holds the arithmetic of one dtype, and chooses and blocks it from the
// sizes of each call. Each other holds a generated epilogue. This header needs no other, because packages hold it.
#ifndef FUSEPASS_ENTRY_H
#define FUSEPASS_ENTRY_H

#include <stdint.h>

namespace fusepass {

struct Epilogue;  // what the symbol `epilogue` of a generated library is

// Those of torch's stable C interface. A driver is not linked to torch.
struct Threads {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*count)(uint32_t*);
};

enum Status { DONE, BAD_INDICES, NO_RESOURCES };

using Message = char[160];

constexpr int MOST_LINKED = 4;

// The symbol `run` of a driver. It makes one call for each of the `epilogues`, which end with a null pointer. A call's
// `numbers` are the `Sizes` of call.h, and then an `Argument` for each input. Its `tensors` are the inputs and then the
// results, which are contiguous. Unless all is done, it leaves the cause in `message`.
using Run = Status(const Epilogue* const* epilogues, const Threads*, const int64_t* numbers, void* const* tensors,
                   Message message);

}  // namespace fusepass

#endif
