// What happens around the arithmetic of every call: it reads the arguments, checks the indices among them, gives
// each reduction memory for its partial results, and merges those at the end.
#pragma once

#include <stdlib.h>

#include "indices.h"
#include "partials.h"

using fusepass::Status;

constexpr i64 itemsize(Dtype dtype) {
  constexpr i64 SIZES[] = {4, 2, 2, 1, 4, 8};
  return SIZES[int(dtype)];
}

class Driver {
 public:
  // `layouts` and `data` have room for each input and output, and `side_gemm` for each input.
  Driver(const fusepass::Epilogue& epilogue, const i64* numbers, void* const* tensors, Layout* layouts, char** data,
         SideGemm* side_gemm)
      : epilogue(epilogue), arguments(reinterpret_cast<const Argument*>(numbers + sizeof(Sizes) / sizeof(i64))),
        results(tensors + epilogue.input_count), layouts(layouts), data(data) {
    static_cast<Sizes&>(plan) = read<Sizes>(numbers);
    plan.products = epilogue.products, plan.tensors = epilogue.input_count + epilogue.output_count;
    plan.side_gemm = side_gemm, plan.layouts = layouts, plan.finish = epilogue.finish;
    for (i64 at = 0; at < epilogue.input_count; at++) read_input(at, static_cast<char*>(tensors[at]), side_gemm);
  }

  ~Driver() { free(gathered), free(partial_memory); }

  // `choose(plan, reduces_rows, threads)` gives the blocking, and `multiply(call)` whether the call could run.
  template <class Choose, class Multiply>
  Status run(const fusepass::Threads* torch, fusepass::Message message, Choose choose, Multiply multiply) {
    uint32_t threads = 1;
    bool is_empty = rows() == 0 || plan.n == 0;
    if (plan.gather && !(gathered = static_cast<i64*>(malloc((rows() + 1) * sizeof(i64))))) return lacking(message);
    if (!check_indices(message)) return fusepass::BAD_INDICES;
    if ((plan.torch = torch)->count(&threads)) return lacking(message);
    static_cast<Blocking&>(plan) = is_empty ? Blocking{1, 1, 1, 1, 1} : choose(plan, reduces_rows(), threads);
    if (!place_outputs() || !(is_empty || multiply(Call{plan, data}))) return lacking(message);
    for (i64 index = 0; partial_memory && index < epilogue.output_count; index++) merge(index);
    return fusepass::DONE;
  }

 private:
  i64 rows() const { return plan.batch * plan.m; }

  bool reduces_rows() const {
    for (i64 index = 0; index < epilogue.output_count; index++)
      if (epilogue.outputs[index].kind >= Writes::ROWSUM) return true;
    return false;
  }

  static Status lacking(fusepass::Message message) {
    snprintf(message, sizeof(fusepass::Message), "a fused product could not get its threads or their working memory");
    return fusepass::NO_RESOURCES;
  }

  void read_input(i64 at, char* tensor, SideGemm* side_gemm) {
    const auto [kind, dtype] = epilogue.inputs[at];
    const Argument& x = arguments[at];
    bool is_streamed = (kind == Reads::MATRIX || kind == Reads::GROUPS) && x.rows == rows() && x.column_stride == 1;
    i64 group_rows = kind == Reads::GROUPS ? rows() / most(x.rows, 1) : 1;
    data[at] = tensor;
    layouts[at] = {x.row_stride, x.column_stride, x.batch_stride, group_rows, is_streamed * itemsize(dtype)};
    if (kind == Reads::LEFT) side_gemm[plan.side_gemm_count++] = {at, x.columns, dtype == Dtype::FLOAT32};
    if (kind == Reads::GATHER) plan.gather = at;
    if (kind == Reads::ROW_ENDS) plan.row_ends = at;
    if (kind == Reads::DEPTH_ENDS) plan.depth_ends = at;
  }

  bool check_indices(fusepass::Message message) {
    for (i64 at = 0; at < epilogue.input_count; at++) {
      Reads kind = epilogue.inputs[at].kind;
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
    float* first = reinterpret_cast<float*>(data[epilogue.input_count + index]);
    Writes kind = epilogue.outputs[index].kind;
    if (kind == Writes::STORE) return {first, 0, 0};
    if (kind == Writes::COLSUM) return {first, plan.batch * parts(plan.m, SUMMED_ROWS), plan.n};
    return {first, parts(plan.n, plan.subtile_n), rows()};
  }

  // How many elements apart an output's columns lie in its result, and where the first one is.
  i64 spacing(const OutputType& output) const { return epilogue.interleaved ? output.halves : 1; }

  char* start_of(const OutputType& output) const {
    i64 first = output.half * (epilogue.interleaved ? 1 : plan.n);
    return static_cast<char*>(results[output.result]) + first * itemsize(output.dtype);
  }

  bool place_outputs() {
    i64 floats = 0;
    for (i64 index = 0, at = epilogue.input_count; index < epilogue.output_count; index++, at++) {
      const OutputType& output = epilogue.outputs[index];
      data[at] = start_of(output);
      layouts[at] = {output.halves * plan.n, 1, 0, 1, (spacing(output) == 1) * itemsize(output.dtype)};
      if (Partials own = partials_of(index); output.kind != Writes::STORE) floats += own.count * own.width + 1;
    }
    // Column sums are added to, so they start as zeros.
    if (floats && !(partial_memory = static_cast<float*>(calloc(floats, sizeof(float))))) return false;
    float* next = partial_memory;
    for (i64 index = 0, at = epilogue.input_count; index < epilogue.output_count; index++, at++)
      if (Partials own = partials_of(index); epilogue.outputs[index].kind != Writes::STORE) {
        data[at] = reinterpret_cast<char*>(next), layouts[at] = {own.width, 1, 0, 1, 0};
        next += own.count * own.width;
      }
    return true;
  }

  void merge(i64 index) const {
    const OutputType& output = epilogue.outputs[index];
    void* to = start_of(output);
    if (output.kind == Writes::ROWMAX) {
      void* total = start_of(epilogue.outputs[index + 1]);
      merge_softmax(partials_of(index), partials_of(index + 1), static_cast<float*>(to), static_cast<float*>(total));
    } else if (output.kind == Writes::COLSUM || output.kind == Writes::ROWSUM) {
      if (output.dtype == Dtype::FLOAT32) merge_sums(partials_of(index), static_cast<float*>(to), spacing(output));
      if (output.dtype == Dtype::BFLOAT16) merge_sums(partials_of(index), static_cast<bfloat16*>(to), spacing(output));
      if (output.dtype == Dtype::FLOAT16) merge_sums(partials_of(index), static_cast<float16*>(to), spacing(output));
    }
  }

  const fusepass::Epilogue& epilogue;
  const Argument* arguments;
  void* const* results;
  Layout* layouts;
  char** data;
  Plan plan = {};
  i64* gathered = nullptr;
  float* partial_memory = nullptr;
};

// As `Driver::run`, with the arguments of `fusepass::Run`.
template <class Choose, class Multiply>
Status drive(const fusepass::Epilogue* epilogue, const fusepass::Threads* torch, const i64* numbers,
             void* const* tensors, fusepass::Message message, Choose choose, Multiply multiply) {
  i64 count = epilogue->input_count + epilogue->output_count;
  auto layouts = static_cast<Layout*>(__builtin_alloca(count * sizeof(Layout)));
  auto data = static_cast<char**>(__builtin_alloca(count * sizeof(char*)));
  auto side_gemm = static_cast<SideGemm*>(__builtin_alloca(count * sizeof(SideGemm)));
  return Driver(*epilogue, numbers, tensors, layouts, data, side_gemm).run(torch, message, choose, multiply);
}
