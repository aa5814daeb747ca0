// A stand-in for the CUDA runtime. It has one device, whose memory is the host's, and it launches nothing.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sys/mman.h>

#include "driver_types.h"

#define API extern "C" int

namespace {

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

size_t capacity() { return setting("SIM_GIB", 80) << 30; }
bool counting() { return setting("SIM_COUNTING", 0); }

// Never destroyed, since PyTorch frees memory while the process exits.
auto& device_blocks = *new std::map<char*, size_t>;
auto& pinned_blocks = *new std::map<char*, size_t>;
size_t used;
long handles;
std::mutex mutex;

}  // namespace

// Memory

API cudaMalloc(char** block, size_t size) {
  std::lock_guard<std::mutex> guard(mutex);
  if (used + size > capacity()) return cudaErrorMemoryAllocation;
  // A count needs the addresses of large tensors, and never their contents.
  int access = counting() && size > (2 << 20) ? PROT_NONE : PROT_READ | PROT_WRITE;
  *block = (char*)mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*block == MAP_FAILED) abort();
  device_blocks[*block] = size;
  used += size;
  return cudaSuccess;
}

API cudaFree(char* block) {
  std::lock_guard<std::mutex> guard(mutex);
  if (!block) return cudaSuccess;
  munmap(block, device_blocks[block]);
  used -= device_blocks[block];
  device_blocks.erase(block);
  return cudaSuccess;
}

API cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  *free = capacity() - used;
  return cudaSuccess;
}

API cudaHostAlloc(char** block, size_t size, int) {
  std::lock_guard<std::mutex> guard(mutex);
  *block = (char*)malloc(size);
  pinned_blocks[*block] = size;
  return cudaSuccess;
}

API cudaFreeHost(char* block) {
  std::lock_guard<std::mutex> guard(mutex);
  pinned_blocks.erase(block);
  free(block);
  return cudaSuccess;
}

API cudaPointerGetAttributes(cudaPointerAttributes* attributes, char* address) {
  std::lock_guard<std::mutex> guard(mutex);
  memset(attributes, 0, sizeof *attributes);
  auto block = pinned_blocks.upper_bound(address);
  if (block == pinned_blocks.begin()) return cudaSuccess;
  --block;
  if (address < block->first + block->second) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

API cudaMemcpyAsync(void* target, void* source, size_t size) {
  if (!counting()) memmove(target, source, size);
  return cudaSuccess;
}

// The device and its driver

API cudaGetDeviceCount(int* count) {
  *count = 1;
  return setting("SIM_DRIVER", CUDA_OF_TORCH) / 1000 < CUDA_OF_TORCH / 1000 ? cudaErrorInsufficientDriver : cudaSuccess;
}

API cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, "Simulated GPU");
  device->totalGlobalMem = capacity();
  device->major = setting("SIM_SM", 90) / 10;
  device->minor = setting("SIM_SM", 90) % 10;
  device->warpSize = 32;
  device->multiProcessorCount = 132;
  device->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

API cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return cudaSuccess;
}

#define ANSWERS(name, value) API name(int* answer) { *answer = value; return cudaSuccess; }
ANSWERS(cudaGetDevice, 0)
ANSWERS(cudaDeviceGetAttribute, 0)
ANSWERS(cudaEventElapsedTime, 0)
ANSWERS(cudaRuntimeGetVersion, CUDA_OF_TORCH)
ANSWERS(cudaDriverGetVersion, setting("SIM_DRIVER", CUDA_OF_TORCH))

// Streams and events. All work is done when its call returns.

#define MAKES_A_HANDLE(name) API name(long* handle) { *handle = ++handles; return cudaSuccess; }
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)

#define IS_NOT_CAPTURING(name) API name(void*, int* status) { *status = 0; return cudaSuccess; }
IS_NOT_CAPTURING(cudaStreamIsCapturing)
IS_NOT_CAPTURING(cudaStreamGetCaptureInfo)

#define DOES_NOTHING(name) API name() { return cudaSuccess; }
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(any_other_driver_call)

API cudaGetDriverEntryPointByVersion(char* name, void** entry, int, long, int* status) {
  bool known = strcmp(name, "cuDevicePrimaryCtxGetState") == 0;
  *entry = known ? (void*)cuDevicePrimaryCtxGetState : (void*)any_other_driver_call;
  if (status) *status = 0;
  return cudaSuccess;
}
