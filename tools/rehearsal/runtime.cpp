// A stand-in for the CUDA runtime, under the simulated GPU and the null device. Its one device has the host's memory.
#include "runtime.h"

#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <string>
#include <sys/mman.h>
#include <utility>

namespace {

using Blocks = std::map<char*, size_t>;
struct Count { long calls, amount; };

const bool is_null = setting("SIM_NULL", 0);
size_t capacity() { return setting("SIM_GIB", 80) << 30; }

// Never destroyed, since PyTorch frees memory while the process exits.
auto& device_blocks = *new Blocks;
auto& pooled_blocks = *new Blocks;  // those that were taken during a capture, and so are a graph's own
auto& pinned_blocks = *new Blocks;
auto& tables = *new std::map<void*, std::string>;  // the null device's small uploads since its last launch
auto& tally = *new std::map<std::string, Count>;
bool tallying;
size_t used;
long handles;
long capture;  // the one that is under way. It covers every stream
bool is_spoilt;  // by a wait
std::recursive_mutex mutex;

bool holds(const Blocks& blocks, char* address) {
  std::lock_guard guard(mutex);
  auto block = blocks.upper_bound(address);
  return block != blocks.begin() && address < std::prev(block)->first + std::prev(block)->second;
}

}  // namespace

long new_handle() { return ++handles; }

void note(const char* kind, const char* name, long amount) {
  if (!tallying) return;
  std::lock_guard guard(mutex);
  auto& count = tally[std::string(capture ? "captured" : kind) + "\t" + name];
  count = {count.calls + 1, count.amount + amount};
}

int launch(const char* name) {
  if (!is_null) {
    fprintf(stderr, "The simulated GPU has no kernel for %s.\n", name);
    return cudaErrorNotSupported;
  }
  std::lock_guard guard(mutex);
  tables.clear();
  note("launch", name);
  return cudaSuccess;
}

// For Python

API start_tally() {
  tally.clear();
  return tallying = true;
}

extern "C" const char* stop_tally() {
  static std::string text;
  tallying = false;
  text.clear();
  for (auto& [name, count] : tally) {
    text += name + "\t" + std::to_string(count.calls) + "\t" + std::to_string(count.amount) + "\n";
  }
  return text.c_str();
}

API belongs_to_a_graph(char* address) { return holds(pooled_blocks, address); }

// Memory

API cudaMalloc(char** block, size_t size) {
  std::lock_guard guard(mutex);
  if (used + size > capacity()) return cudaErrorMemoryAllocation;
  // The null device needs addresses, and never what lies there.
  int access = is_null ? PROT_NONE : PROT_READ | PROT_WRITE;
  *block = (char*)mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*block == MAP_FAILED) abort();
  device_blocks[*block] = size;
  if (capture) pooled_blocks[*block] = size;
  used += size;
  return cudaSuccess;
}

API cudaFree(char* block) {
  std::lock_guard guard(mutex);
  if (!block) return cudaSuccess;
  munmap(block, device_blocks[block]);
  used -= device_blocks[block];
  device_blocks.erase(block);
  pooled_blocks.erase(block);
  return cudaSuccess;
}

API cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  *free = capacity() - used;
  return cudaSuccess;
}

API cudaHostAlloc(char** block, size_t size, int) {
  std::lock_guard guard(mutex);
  note("pinned", "cudaHostAlloc", size);
  *block = (char*)malloc(size);
  pinned_blocks[*block] = size;
  return cudaSuccess;
}

API cudaFreeHost(char* block) {
  std::lock_guard guard(mutex);
  pinned_blocks.erase(block);
  free(block);
  return cudaSuccess;
}

API cudaPointerGetAttributes(cudaPointerAttributes* attributes, char* address) {
  memset(attributes, 0, sizeof *attributes);
  if (holds(pinned_blocks, address)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// From the null device come zeros, and true for a single flag. A small table that no kernel can have changed comes
// back as it went, since DDP sends itself the order of its buckets that way.
API cudaMemcpyAsync(char* target, char* source, size_t size, cudaMemcpyKind kind) {
  std::lock_guard guard(mutex);
  note("copy", kind == cudaMemcpyHostToDevice ? "to the device" : "from the device", size);
  if (!is_null) {
    memmove(target, source, size);
  } else if (kind == cudaMemcpyHostToDevice && size < 4096) {
    tables[target].assign(source, size);
  } else if (kind == cudaMemcpyDeviceToHost) {
    memset(target, size == 1, size);
    if (tables.count(source)) tables[source].copy(target, size);
  }
  return cudaSuccess;
}

// The device, which is an H100 unless SIM_SM or SIM_GIB says otherwise

API cudaGetDeviceCount(int* count) {
  *count = 1;
  return setting("SIM_DRIVER", CUDA_OF_TORCH) / 1000 < CUDA_OF_TORCH / 1000 ? cudaErrorInsufficientDriver : cudaSuccess;
}

API cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, is_null ? "Null device" : "Simulated GPU");
  device->totalGlobalMem = capacity();
  device->major = setting("SIM_SM", 90) / 10;
  device->minor = setting("SIM_SM", 90) % 10;
  device->warpSize = 32;
  device->multiProcessorCount = 132;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = 2147483647;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->sharedMemPerBlock = 49152;
  device->sharedMemPerBlockOptin = 232448;
  device->sharedMemPerMultiprocessor = 233472;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->l2CacheSize = 50 << 20;
  device->memoryBusWidth = 5120;
  return cudaSuccess;
}

API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  std::map<cudaDeviceAttr, long> values = {
      {cudaDevAttrMaxThreadsPerBlock, device.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, device.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, device.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
      {cudaDevAttrWarpSize, device.warpSize},
      {cudaDevAttrMaxRegistersPerBlock, device.regsPerBlock},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrGlobalMemoryBusWidth, device.memoryBusWidth},
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerMultiProcessor, device.maxThreadsPerMultiProcessor},
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
  };
  *value = values[attribute];
  return cudaSuccess;
}

API cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute) { return cudaDeviceGetAttribute(value, attribute); }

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

ANSWERS(cudaGetDevice, 0)
ANSWERS(cudaRuntimeGetVersion, CUDA_OF_TORCH)
ANSWERS(cudaDriverGetVersion, setting("SIM_DRIVER", CUDA_OF_TORCH))
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(any_other_driver_call)

API cudaGetDriverEntryPointByVersion(char* name, void** entry, int, long, int* status) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *entry = own ? own : (void*)any_other_driver_call;
  if (status) *status = 0;
  return cudaSuccess;
}

// Streams and events. All work is done when its call returns. As on a real device, a wait spoils a capture.

static int wait(const char* name) {
  note("wait", name);
  is_spoilt = capture;
  return capture ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

#define WAITS(name) API name() { return wait(#name); }
WAITS(cudaDeviceSynchronize)
WAITS(cudaStreamSynchronize)
WAITS(cudaEventSynchronize)
WAITS(cudaMemcpy)
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventDestroy)

API cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return cudaSuccess;
}

// Graphs. On the simulated GPU, graphs.py gives them their contents.

API cudaStreamBeginCapture() {
  capture = new_handle();
  return cudaSuccess;
}

API cudaStreamEndCapture(void*, long* graph) {
  *graph = is_spoilt ? 0 : capture;
  capture = 0;
  return std::exchange(is_spoilt, false) ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

API cudaStreamGetCaptureInfo(void*, int* status, long* id, long* graph) {
  *status = capture != 0;
  if (id) *id = capture;
  if (graph) *graph = capture;
  return cudaSuccess;
}

API cudaStreamIsCapturing(void* stream, int* status) { return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr); }

API cudaGraphGetNodes(void*, void*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

API cudaGraphLaunch() { return is_null ? launch("graph") : cudaSuccess; }
MAKES_A_HANDLE(cudaGraphInstantiate)
MAKES_A_HANDLE(cudaGraphInstantiateWithFlags)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
