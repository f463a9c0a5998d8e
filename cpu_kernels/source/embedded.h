// Loads a kernel whose libraries lie in Inductor's C++ as bytes, as a GPU's kernels do.
//
// These are the very bytes that passed the self-check. Compiled from source, they would get Inductor's flags.
#include <dlfcn.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

extern "C" int32_t torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
extern "C" int32_t torch_get_num_threads(uint32_t*);

namespace fusepass {

// The file stays open, because the loader would take a later one with its number for the same library.
static void* load(const unsigned char* bytes, size_t size, const char* symbol) {
  int file = memfd_create("fusepass", MFD_CLOEXEC);
  if (file < 0 || write(file, bytes, size) != ssize_t(size))
    throw std::runtime_error("fusepass cannot load a kernel: the system gives no file in memory for it");
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* found = library ? dlsym(library, symbol) : nullptr) return found;
  throw std::runtime_error(std::string("fusepass cannot load a kernel: ") + dlerror());
}

static void require(bool has_them, const char* instructions) {
  if (!has_them)
    throw std::runtime_error(std::string("this model's fused kernels need a CPU with ") + instructions +
                             "; package it on the kind of CPU that serves it");
}

#ifdef __x86_64__
// Linux lets a process use AMX's registers only once it has asked.
[[maybe_unused]] static bool may_use_amx() { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }
#elif defined(__aarch64__)
[[maybe_unused]] static bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

static void call(void* run, const Epilogue* const* epilogues, const int64_t* numbers, void* const* tensors) {
  static const Threads threads = {torch_parallel_for, torch_get_num_threads};
  Message message;
  if (reinterpret_cast<Run*>(run)(epilogues, &threads, numbers, tensors, message) != DONE)
    throw std::runtime_error(message);
}

}  // namespace fusepass
