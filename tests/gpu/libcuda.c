// As much of the CUDA driver as Triton's launcher calls. It hands each launch to Python.
#include <cuda.h>
#include <stdint.h>

void (*on_launch)(void *function, int programs, int threads, void *stream, void **arguments);
static uintptr_t handles;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
  on_launch(f, c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX, c->hStream, arguments);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute what, CUdevice device) {
  *value = what == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448 : 32;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute what, CUfunction f) {
  *value = what == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

#define GIVES(name, type, ...) \
  CUresult name(type *out, ##__VA_ARGS__) { return *out = (type)++handles, CUDA_SUCCESS; }
GIVES(cuCtxGetCurrent, CUcontext)
GIVES(cuDeviceGet, CUdevice, int ordinal)
GIVES(cuModuleGetFunction, CUfunction, CUmodule module, const char *name)
GIVES(cuModuleLoadData, CUmodule, const void *image)

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute what, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

// Triton links to these, and should not need them.
#define UNUSED(name) \
  CUresult name##_unused(void) __asm__(#name); \
  CUresult name##_unused(void) { return CUDA_ERROR_NOT_SUPPORTED; }
UNUSED(cuCtxGetDevice)
UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetCurrent)
UNUSED(cuCtxSetLimit)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuDriverGetVersion)
UNUSED(cuGetErrorString)
UNUSED(cuPointerGetAttribute)
UNUSED(cuPointerGetAttributes)
UNUSED(cuStreamIsCapturing)
