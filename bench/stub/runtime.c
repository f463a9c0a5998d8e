/* Enough of the CUDA runtime and cuBLAS for torch to find one H100, on which no kernel computes anything.
 *
 * It is preloaded, so a function that is not here is the real one, and fails for want of a driver.
 * Like the real runtime, it refuses to wait for the GPU, or to free its memory, while a graph is captured.
 * A thread in relaxed mode may still wait for another stream, as torch 2.12 and 2.13 do to begin a capture.
 */
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

#define MEMORY (80ul << 30)
#define ALIGNMENT 4096 /* what precedes a block, and holds its size */

extern int cuCtxSetCurrent(void *context), shared_bytes;
extern long launches;
static uintptr_t handles = 0x1000;
static cudaStream_t captured; /* the stream being captured, or null */
static unsigned long long captures;
static _Thread_local int capture_mode;

static void *handle(void) { return (void *)__atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED); }

#define SUCCEEDS(name, parameters, body) \
  int name parameters { body; return cudaSuccess; }
#define NOT_IN_CAPTURE(name, parameters, body) \
  int name parameters { if (captured) return cudaErrorStreamCaptureUnsupported; body; return cudaSuccess; }
#define IGNORED(name) SUCCEEDS(name, (void), )
#define LAUNCHES(name) SUCCEEDS(name, (void), launches++)
#define MAKES_HANDLE(name) SUCCEEDS(name, (void **made), *made = handle())

int cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int device) {
  *gpu = (struct cudaDeviceProp){
      .name = "stub H100", .major = 9, .minor = 0, .multiProcessorCount = 132, .totalGlobalMem = MEMORY,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 50 << 20, .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = shared_bytes, .sharedMemPerMultiprocessor = 228 << 10, .memoryBusWidth = 5120};
  return cudaSuccess;
}

SUCCEEDS(cudaGetDeviceProperties_v2, (struct cudaDeviceProp *gpu, int device), cudaGetDeviceProperties(gpu, device))
SUCCEEDS(cudaGetDeviceCount, (int *count), *count = 1)
SUCCEEDS(cudaGetDevice, (int *device), *device = 0)
SUCCEEDS(cudaSetDevice, (int device), cuCtxSetCurrent((void *)1))
SUCCEEDS(cudaDriverGetVersion, (int *version), *version = 13000)
SUCCEEDS(cudaDeviceGetAttribute, (int *value), *value = 1)
SUCCEEDS(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0; *greatest = -3)
SUCCEEDS(cudaFuncGetAttributes, (struct cudaFuncAttributes *found),
         *found = ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90}))
SUCCEEDS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks), *blocks = 1)
SUCCEEDS(cudaMemGetInfo, (size_t *free, size_t *total), *free = *total = MEMORY)
IGNORED(cudaGetLastError) IGNORED(cudaPeekAtLastError) IGNORED(cudaFuncSetAttribute)

/* Pages that nothing touches cost nothing, so tensors can have their real sizes. */
int cudaMalloc(char **block, size_t size) {
  char *start = mmap(0, size + ALIGNMENT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)start = size + ALIGNMENT;
  *block = start + ALIGNMENT;
  return cudaSuccess;
}

NOT_IN_CAPTURE(cudaFree, (char *block), if (block) munmap(block - ALIGNMENT, *(size_t *)(block - ALIGNMENT)))
SUCCEEDS(cudaHostAlloc, (char **block, size_t size), cudaMalloc(block, size))
SUCCEEDS(cudaMemcpyAsync, (void *to, void *from, size_t size, enum cudaMemcpyKind kind),
         if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size); else launches++)
LAUNCHES(cudaMemsetAsync) IGNORED(cudaFreeHost)

/* A package copies its weights to a block of its own, and torch asks where that lies. */
NOT_IN_CAPTURE(cudaMemcpy, (void *to, void *from, size_t size, enum cudaMemcpyKind kind),
               cudaMemcpyAsync(to, from, size, kind))
SUCCEEDS(cudaPointerGetAttributes, (struct cudaPointerAttributes *found),
         *found = ((struct cudaPointerAttributes){.type = cudaMemoryTypeDevice}))

MAKES_HANDLE(cudaStreamCreateWithPriority) MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaEventCreate)
NOT_IN_CAPTURE(cudaDeviceSynchronize, (void), )
NOT_IN_CAPTURE(cudaEventSynchronize, (void), )
SUCCEEDS(cudaEventElapsedTime, (float *milliseconds), *milliseconds = 1) /* Inductor times its tiles */
IGNORED(cudaEventRecord) IGNORED(cudaEventRecordWithFlags) IGNORED(cudaEventQuery) IGNORED(cudaEventDestroy)
IGNORED(cudaStreamWaitEvent) IGNORED(cudaStreamQuery)

int cudaStreamSynchronize(cudaStream_t stream) {
  int allowed = !captured || (stream != captured && capture_mode == cudaStreamCaptureModeRelaxed);
  return allowed ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

SUCCEEDS(cudaThreadExchangeStreamCaptureMode, (int *mode), int before = capture_mode; capture_mode = *mode; *mode = before)
SUCCEEDS(cudaStreamBeginCapture, (cudaStream_t stream), captured = stream; captures++)
SUCCEEDS(cudaStreamEndCapture, (cudaStream_t stream, void **graph), captured = 0; *graph = handle())
SUCCEEDS(cudaStreamIsCapturing, (cudaStream_t stream, int *status), *status = stream && stream == captured)
SUCCEEDS(cudaStreamGetCaptureInfo, (cudaStream_t stream, int *status, unsigned long long *id, void **graph),
         cudaStreamIsCapturing(stream, status); if (id) *id = captures; if (graph) *graph = (void *)1)
SUCCEEDS(cudaGraphGetNodes, (void *graph, void *nodes, size_t *count), *count = 1)
MAKES_HANDLE(cudaGraphInstantiateWithFlags) LAUNCHES(cudaGraphLaunch)
IGNORED(cudaGraphDestroy) IGNORED(cudaGraphExecDestroy)

SUCCEEDS(__cudaGetKernel, (void **kernel), *kernel = (void *)1)
IGNORED(__cudaPushCallConfiguration) IGNORED(__cudaPopCallConfiguration)
LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernel) LAUNCHES(cudaLaunchKernelExC)

/* cuBLASLt's descriptors are the real ones, which need no GPU. */
NOT_IN_CAPTURE(cublasCreate_v2, (void **made), *made = handle())
SUCCEEDS(cublasGetMathMode, (void *cublas, int *mode), *mode = 0)
SUCCEEDS(cublasGetPointerMode_v2, (void *cublas, int *mode), *mode = 0)
SUCCEEDS(cublasLtMatmulAlgoGetHeuristic, (void *cublas, void *product, void *a, void *b, void *c, void *d,
                                          void *preference, int wanted, void *results, int *found), *found = 1)
IGNORED(cublasDestroy_v2) IGNORED(cublasSetMathMode) IGNORED(cublasSetPointerMode_v2) IGNORED(cublasSetStream_v2)
IGNORED(cublasSetWorkspace_v2)
LAUNCHES(cublasLtMatmul) LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasSgemv_v2) LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDgemm_v2) LAUNCHES(cublasDgemmStridedBatched) LAUNCHES(cublasDgemv_v2) LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)
