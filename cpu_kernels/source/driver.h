// What happens around the arithmetic of every call: it reads the arguments, checks the indices among them, gives
// each reduction memory for its partial results, and merges those at the end.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "indices.h"
#include "partials.h"

using fusepass::Status;

inline Status lacking(fusepass::Message message) {
  snprintf(message, sizeof(fusepass::Message), "a fused product could not get its threads or their working memory");
  return fusepass::NO_RESOURCES;
}

// From this size on, glibc maps fresh memory for each tensor, and its page faults take a third as long as a product.
// Huge pages need 512 times fewer. It is only advice, so a system that has none may refuse it.
inline void ask_for_huge_pages(const void* first, i64 bytes) {
#ifdef MADV_HUGEPAGE
  constexpr i64 FRESH = 32 << 20, PAGE = 2 << 20;
  i64 start = round_up(i64(first), PAGE), end = (i64(first) + bytes) / PAGE * PAGE;
  if (bytes >= FRESH) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

class Driver {
 public:
  Plan plan = {};

  ~Driver() { free(gathered), free(partial_memory); }

  static i64 room_for(const fusepass::Epilogue& epilogue) {
    return (epilogue.input_count + epilogue.output_count) * (sizeof(Layout) + sizeof(char*) + sizeof(SideGemm));
  }

  // It moves `numbers` and `tensors` on to those of the next call.
  Status read_call(const fusepass::Epilogue* own, const i64*& numbers, void* const*& tensors, void* room,
                   fusepass::Message message) {
    epilogue = own, static_cast<Sizes&>(plan) = read<Sizes>(numbers);
    plan.products = own->products, plan.tensors = own->input_count + own->output_count, plan.finish = own->finish;
    plan.inputs = own->input_count, plan.types = own->inputs, plan.quantise = own->quantise;
    plan.layouts = layouts = static_cast<Layout*>(room), data = reinterpret_cast<char**>(layouts + plan.tensors);
    SideGemm* side_gemm = reinterpret_cast<SideGemm*>(data + plan.tensors);
    plan.side_gemm = side_gemm;
    arguments = reinterpret_cast<const Argument*>(numbers + sizeof(Sizes) / sizeof(i64));
    for (i64 at = 0; at < own->input_count; at++) read_input(at, static_cast<char*>(tensors[at]), side_gemm);
    for (i64 at = 0; at < own->output_count; at++) {
      plan.sums_columns |= own->outputs[at].kind == Writes::COLSUM;
      plan.reduces_rows |= own->outputs[at].kind >= Writes::ROWSUM;
    }
    results = tensors + own->input_count, tensors = results + own->outputs[own->output_count - 1].result + 1;
    numbers = reinterpret_cast<const i64*>(arguments + own->input_count);
    if (plan.gather && !(gathered = static_cast<i64*>(malloc((rows() + 1) * sizeof(i64))))) return lacking(message);
    return check_indices(message) ? fusepass::DONE : fusepass::BAD_INDICES;
  }

  bool is_empty() const { return rows() == 0 || plan.n == 0; }
  Call call() const { return {plan, data}; }

  // Returns whether there was memory for the partial results.
  bool begin(Blocking blocking) { return static_cast<Blocking&>(plan) = blocking, place_outputs(); }

  void end() const {
    for (i64 index = 0; partial_memory && index < epilogue->output_count; index++) merge(index);
  }

  // `choose(plan)` gives the blocking, and `multiply(call)` whether the call could run.
  template <class Choose, class Multiply>
  bool run(Choose choose, Multiply multiply) {
    if (!begin(is_empty() ? Blocking{1, 1, 1, 1, 1} : choose(plan)) || !(is_empty() || multiply(call()))) return false;
    return end(), true;
  }

 private:
  i64 rows() const { return plan.batch * plan.m; }

  void read_input(i64 at, char* tensor, SideGemm* side_gemm) {
    const auto [kind, dtype] = epilogue->inputs[at];
    const Argument& x = arguments[at];
    bool is_streamed = (kind == Reads::MATRIX || kind == Reads::GROUPS) && x.rows == rows() && x.column_stride == 1;
    i64 group_rows = kind == Reads::GROUPS ? rows() / most(x.rows, 1) : 1;
    data[at] = tensor;
    layouts[at] = {x.row_stride, x.column_stride, x.batch_stride, group_rows, is_streamed * itemsize(dtype)};
    if (kind == Reads::LEFT) side_gemm[plan.side_gemm_count++] = {at, x.columns, dtype == Dtype::FLOAT32};
    if (kind == Reads::RIGHT) side_gemm[plan.side_gemm_count - 1].has_fp32_right = dtype == Dtype::FLOAT32;
    if (kind == Reads::WEIGHT_SCALE) plan.scales[plan.scales[0] > 0] = at;
    if (kind == Reads::WEIGHT_ZERO) plan.zeros[plan.zeros[0] > 0] = at;
    if (kind == Reads::GATHER) plan.gather = at;
    if (kind == Reads::ROW_ENDS) plan.row_ends = at;
    if (kind == Reads::DEPTH_ENDS) plan.depth_ends = at;
  }

  bool check_indices(fusepass::Message message) {
    for (i64 at = 0; at < epilogue->input_count; at++) {
      Reads kind = epilogue->inputs[at].kind;
      const Argument& x = arguments[at];
      if (kind == Reads::LABELS && plan.checks_indices) {
        if (!indices::check_labels(reinterpret_cast<i64*>(data[at]), x, plan.n, message)) return false;
      } else if ((kind == Reads::ROW_ENDS || kind == Reads::DEPTH_ENDS) && plan.checks_indices) {
        if (!indices::check_ends(reinterpret_cast<int32_t*>(data[at]), x, message)) return false;
      } else if (kind == Reads::GATHER) {
        if (!indices::check_gather(reinterpret_cast<i64*>(data[at]), x, arguments[0].rows, gathered, message))
          return false;
        data[at] = reinterpret_cast<char*>(gathered);
      }
    }
    return true;
  }

  // A column sum has a partial result for every SUMMED_ROWS rows, and a row reduction one for each subtile.
  Partials partials_of(i64 index) const {
    float* first = reinterpret_cast<float*>(data[epilogue->input_count + index]);
    Writes kind = epilogue->outputs[index].kind;
    if (kind == Writes::STORE) return {first, 0, 0};
    if (kind == Writes::COLSUM) return {first, plan.batch * parts(plan.m, SUMMED_ROWS), plan.n};
    return {first, parts(plan.n, plan.subtile_n), rows()};
  }

  // How many elements apart an output's columns lie in its result, and where the first one is.
  i64 spacing(const OutputType& output) const { return epilogue->interleaved ? output.halves : 1; }

  char* start_of(const OutputType& output) const {
    i64 first = output.half * (epilogue->interleaved ? 1 : plan.n);
    return static_cast<char*>(results[output.result]) + first * itemsize(output.dtype);
  }

  bool place_outputs() {
    i64 floats = 0;
    for (i64 index = 0, at = epilogue->input_count; index < epilogue->output_count; index++, at++) {
      const OutputType& output = epilogue->outputs[index];
      data[at] = start_of(output);
      layouts[at] = {output.halves * plan.n, 1, 0, 1, (spacing(output) == 1) * itemsize(output.dtype)};
      if (Partials own = partials_of(index); output.kind != Writes::STORE) floats += own.count * own.width + 1;
      else if (!output.half) ask_for_huge_pages(data[at], rows() * layouts[at].row_stride * itemsize(output.dtype));
    }
    // Column sums are added to, so they start as zeros.
    if (floats && !(partial_memory = static_cast<float*>(calloc(floats, sizeof(float))))) return false;
    float* next = partial_memory;
    for (i64 index = 0, at = epilogue->input_count; index < epilogue->output_count; index++, at++)
      if (Partials own = partials_of(index); epilogue->outputs[index].kind != Writes::STORE) {
        data[at] = reinterpret_cast<char*>(next), layouts[at] = {own.width, 1, 0, 1, 0};
        next += own.count * own.width;
      }
    return true;
  }

  void merge(i64 index) const {
    const OutputType& output = epilogue->outputs[index];
    void* to = start_of(output);
    if (output.kind == Writes::ROWMAX) {
      void* total = start_of(epilogue->outputs[index + 1]);
      merge_softmax(partials_of(index), partials_of(index + 1), static_cast<float*>(to), static_cast<float*>(total));
    } else if (output.kind == Writes::COLSUM || output.kind == Writes::ROWSUM) {
      if (output.dtype == Dtype::FLOAT32) merge_sums(partials_of(index), static_cast<float*>(to), spacing(output));
      if (output.dtype == Dtype::BFLOAT16) merge_sums(partials_of(index), static_cast<bfloat16*>(to), spacing(output));
      if (output.dtype == Dtype::FLOAT16) merge_sums(partials_of(index), static_cast<float16*>(to), spacing(output));
    }
  }

  const fusepass::Epilogue* epilogue;
  const Argument* arguments;
  void* const* results;
  Layout* layouts;
  char** data = nullptr;
  i64* gathered = nullptr;
  float* partial_memory = nullptr;
};

// With the arguments of `fusepass::Run`. `run(drivers, count, threads)` returns whether the calls could run.
template <class Run>
Status drive(const fusepass::Epilogue* const* epilogues, const fusepass::Threads* torch, const i64* numbers,
             void* const* tensors, fusepass::Message message, Run run) {
  Driver drivers[fusepass::MOST_LINKED];
  i64 count = 0;
  for (; epilogues[count]; count++) {
    void* room = __builtin_alloca(Driver::room_for(*epilogues[count]));
    if (Status status = drivers[count].read_call(epilogues[count], numbers, tensors, room, message)) return status;
  }
  uint32_t threads = 1;
  return !torch->count(&threads) && run(drivers, count, threads) ? fusepass::DONE : lacking(message);
}
