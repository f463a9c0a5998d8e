// Makes a kernel a built-in function of Python's, which takes its numbers and then its tensors.
// It declares what it needs of Python's stable ABI, so that compiling it takes no Python headers.
#include <sys/types.h>

#include "entry.h"

extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ssize_t);
  int flags;
  const char* doc;
};
extern PyObject *PyExc_MemoryError, *PyExc_TypeError;
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* Py_BuildValue(const char*, ...);
char* PyBytes_AsString(PyObject*);
long long PyLong_AsLongLong(PyObject*);
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject*, const char*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

// kernel.py packs this into the bytes that are the function's `self`.
struct Bound {
  fusepass::Run* run;
  fusepass::Threads threads;
  void* (*data_ptr)(PyObject*);  // it throws for anything but a tensor with memory
  PyObject* bad_indices;         // the class of that error
  ssize_t number_count, tensor_count;
  const fusepass::Epilogue* epilogues[fusepass::MOST_LINKED + 1];
};

static PyObject* fail(PyObject* error, const char* message) { return PyErr_SetString(error, message), nullptr; }

static PyObject* call(PyObject* self, PyObject* const* args, ssize_t count) {
  Bound bound;
  __builtin_memcpy(&bound, PyBytes_AsString(self), sizeof(bound));
  if (count != bound.number_count + bound.tensor_count) return fail(PyExc_TypeError, "wrong number of arguments");
  auto numbers = static_cast<int64_t*>(__builtin_alloca(bound.number_count * sizeof(int64_t)));
  auto tensors = static_cast<void**>(__builtin_alloca(bound.tensor_count * sizeof(void*)));
  for (ssize_t at = 0; at < bound.number_count; at++) numbers[at] = PyLong_AsLongLong(args[at]);
  if (PyErr_Occurred()) return nullptr;
  try {
    for (ssize_t at = 0; at < bound.tensor_count; at++) tensors[at] = bound.data_ptr(args[bound.number_count + at]);
  } catch (...) {
    return fail(PyExc_TypeError, "a fused product takes tensors whose values are in memory");
  }
  fusepass::Message message;
  void* state = PyEval_SaveThread();
  fusepass::Status status = bound.run(bound.epilogues, &bound.threads, numbers, tensors, message);
  PyEval_RestoreThread(state);
  if (status == fusepass::DONE) return Py_BuildValue("");
  return fail(status == fusepass::BAD_INDICES ? bound.bad_indices : PyExc_MemoryError, message);
}

extern "C" __attribute__((visibility("default"))) PyObject* bind_kernel(PyObject* bound) {
  constexpr int METH_FASTCALL = 0x80;
  static PyMethodDef method = {"fusepass_kernel", call, METH_FASTCALL, nullptr};
  return PyCFunction_NewEx(&method, bound, nullptr);
}
