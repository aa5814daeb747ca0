// The null device's kernel launches, driver, cuBLAS, cuSOLVER and cuDNN. They check and count, and compute nothing.
#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "runtime.h"

#define LAUNCHES(name) API name() { return launch(#name); }

namespace {

struct Configuration { dim3 grid, block; size_t shared; void* stream; };
thread_local Configuration pending;

auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

int launch_kernel(const char* name, dim3 grid, dim3 block) {
  unsigned threads = block.x * block.y * block.z;
  bool is_empty = !grid.x || !grid.y || !grid.z || !threads;
  if (is_empty || grid.x >= 1u << 31 || grid.y > 65535 || grid.z > 65535 || threads > 1024) {
    fprintf(stderr, "%s has the grid %u x %u x %u, with %u threads.\n", name, grid.x, grid.y, grid.z, threads);
    abort();
  }
  return launch(name ? name : "unknown");
}

}  // namespace

// PyTorch's kernels

extern "C" void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) { kernel_names()[stub] = name; }

API __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pending = {grid, block, shared, stream};
  return cudaSuccess;
}

API __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared = pending.shared;
  *stream = pending.stream;
  return cudaSuccess;
}

API __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

API cudaLaunchKernel(const void* stub, dim3 grid, dim3 block) { return launch_kernel(kernel_names()[stub], grid, block); }
API __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block) { return cudaLaunchKernel(stub, grid, block); }
API cudaLaunchKernelExC(cudaLaunchConfig_t* how, const void* stub) { return cudaLaunchKernel(stub, how->gridDim, how->blockDim); }

API cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  memset(attributes, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = setting("SIM_SM", 90);
  attributes->numRegs = 32;
  return cudaSuccess;
}

ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)
DOES_NOTHING(cudaFuncSetAttribute)
LAUNCHES(cudaMemsetAsync)

// The driver, for Triton's kernels and those that PyTorch compiles as it runs. A function is its name.

API cuModuleGetFunction(char** function, void*, const char* name) {
  *function = strdup(name);
  return cudaSuccess;
}

API cuLaunchKernel(char* function, unsigned x, unsigned y, unsigned z, unsigned across, unsigned down, unsigned deep) {
  return launch_kernel(function, dim3(x, y, z), dim3(across, down, deep));
}

API cuLaunchKernelEx(dim3* sizes, char* function) { return launch_kernel(function, sizes[0], sizes[1]); }

API cuFuncGetAttribute(int* value, int attribute) {
  const int most_threads = 0, registers = 4;
  *value = attribute == most_threads ? 1024 : attribute == registers ? 32 : 0;
  return cudaSuccess;
}

API cuPointerGetAttribute(void** value, int, void* pointer) {
  *value = pointer;
  return cudaSuccess;
}

API cuGetErrorString(int, const char** text) {
  *text = "an error of the null device";
  return cudaSuccess;
}

ANSWERS(cuCtxGetDevice, 0)
ANSWERS(cuDeviceGet, 0)
ANSWERS(cuDeviceGetCount, 1)
ANSWERS(cuDriverGetVersion, CUDA_OF_TORCH)
MAKES_A_HANDLE(cuCtxGetCurrent)
MAKES_A_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_A_HANDLE(cuModuleLoad)
MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleLoadDataEx)
DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuOccupancyMaxActiveClusters)
DOES_NOTHING(cuPointerGetAttributes)
DOES_NOTHING(cuTensorMapEncodeIm2col)
DOES_NOTHING(cuTensorMapEncodeTiled)

// cuBLAS and cuSOLVER

API cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return cudaSuccess;
}

MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cusolverDnCreate)
MAKES_A_HANDLE(cusolverDnCreateParams)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasLtMatmulDescCreate)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceCreate)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutCreate)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
DOES_NOTHING(cusolverDnSetStream)
DOES_NOTHING(cusolverDnDestroy)
DOES_NOTHING(cusolverDnDestroyParams)
DOES_NOTHING(cusolverDnXpotrf_bufferSize)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasStrsmBatched)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cusolverDnSpotrfBatched)
LAUNCHES(cusolverDnXpotrf)

// cuDNN, which has one engine for each convolution, and needs no workspace

API cudnnBackendCreateDescriptor(int, long* descriptor) {
  *descriptor = new_handle();
  return cudaSuccess;
}

API cudnnBackendGetAttribute(void*, int attribute, int type, long wanted, long* count, long* values) {
  const int engines = 202, integer = 3;
  if (count) *count = attribute == engines || (type == integer && wanted == 1);
  if (values && type == integer && wanted) *values = 0;
  return cudaSuccess;
}

API cudnnGetStream(void*, void** stream) {
  *stream = nullptr;
  return cudaSuccess;
}

#define NEEDS_NO_BYTES(name, ...) API name(void*, int, int, __VA_ARGS__, size_t* bytes) { return *bytes = 0; }
NEEDS_NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void*, void*)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void*, void*, void*, void*, void*)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void*, void*, void*, void*, void*, void*, void*)
MAKES_A_HANDLE(cudnnCreate)
MAKES_A_HANDLE(cudnnCreateTensorDescriptor)
DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cudnnBackendDestroyDescriptor)
DOES_NOTHING(cudnnBackendFinalize)
DOES_NOTHING(cudnnBackendSetAttribute)
DOES_NOTHING(cudnnSetTensorNdDescriptor)
DOES_NOTHING(cudnnDestroyTensorDescriptor)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
