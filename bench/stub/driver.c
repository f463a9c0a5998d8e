/* Enough of libcuda for Triton to load and launch kernels. It runs nothing: launches go to `on_launch`.
 *
 * Like the real driver, it keeps a context for each thread, and refuses a tensor map that breaks the rules
 * in cuda.h. A module's handle is the address of its cubin.
 */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

void (*on_launch)(const CUlaunchConfig *config, CUfunction function, void **parameters);
int shared_bytes = 232448, maps_encoded;
long launches;
static __thread CUcontext current;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  launches++;
  if (on_launch) on_launch(config, function, parameters);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  uint64_t itemsize = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2, box_row = box[0] * itemsize;
  uint64_t fields[16] = {(uint64_t)address, type, shape[1], shape[0], strides[0], box[1], box[0], swizzle, fill};
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (rank != 2 || fields[0] % 16 || strides[0] % 16 || strides[0] < shape[0] * itemsize || box[0] > 256 ||
      box[1] > 256 || box_row % 16 || (swizzle && box_row > 16u << swizzle))
    return CUDA_ERROR_INVALID_VALUE;
  memcpy(map, fields, sizeof fields);
  maps_encoded++;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes : 1;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "invalid argument";
  return CUDA_SUCCESS;
}

#define SUCCEEDS(name, parameters, body) \
  CUresult name parameters { body; return CUDA_SUCCESS; }

SUCCEEDS(cuCtxGetCurrent, (CUcontext *context), *context = current)
SUCCEEDS(cuCtxSetCurrent, (CUcontext context), current = context)
SUCCEEDS(cuCtxGetDevice, (CUdevice *device), *device = 0)
SUCCEEDS(cuCtxGetLimit, (size_t *value, CUlimit limit), *value = 0)
SUCCEEDS(cuCtxSetLimit, (CUlimit limit, size_t value), )
SUCCEEDS(cuDeviceGet, (CUdevice *device, int ordinal), *device = ordinal)
SUCCEEDS(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), *context = (CUcontext)1)
SUCCEEDS(cuDriverGetVersion, (int *version), *version = CUDA_VERSION)
SUCCEEDS(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute which, int value), )
SUCCEEDS(cuFuncSetCacheConfig, (CUfunction function, CUfunc_cache config), )
SUCCEEDS(cuModuleLoadData, (CUmodule *module, const void *cubin), *module = (CUmodule)cubin)
SUCCEEDS(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name), *function = (CUfunction)module)
SUCCEEDS(cuModuleUnload, (CUmodule module), )
SUCCEEDS(cuPointerGetAttribute, (void *value, CUpointer_attribute which, CUdeviceptr address), *(CUdeviceptr *)value = address)
SUCCEEDS(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), *status = CU_STREAM_CAPTURE_STATUS_NONE)

/* Inductor has a launcher of its own, and torch asks about contexts. */
SUCCEEDS(cuLaunchKernel, (CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                          unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra), launches++)
SUCCEEDS(cuModuleLoad, (CUmodule *module, const char *path), *module = (CUmodule)1)
SUCCEEDS(cuDeviceGetCount, (int *count), *count = 1)
SUCCEEDS(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *active), *flags = 0; *active = 1)
