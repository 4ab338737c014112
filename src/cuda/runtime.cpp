#include "cuda/runtime.h"

#include <map>
#include <mutex>
#include <set>

#include "cuda/decode.h"
#include "support/fail.h"

namespace nybble::cuda {
namespace {

/// Shared memory beyond 48 KB has to be asked for, once per kernel and device. A kernel always asks for the
/// same amount.
void allow_shared_memory(const void* kernel, int bytes, int index) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.contains({kernel, index})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  allowed.insert({kernel, index});
}

struct LaunchConfig : cudaLaunchConfig_t {
  cudaLaunchAttribute storage[2] = {};

  LaunchConfig(const Launch& shape, const Device& device)
      : cudaLaunchConfig_t{dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
                           stream_of(device),  storage,             0} {
    if (shape.cluster > 1) {
      storage[numAttrs].id = cudaLaunchAttributeClusterDimension;
      storage[numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    if (shape.overlap) {
      storage[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      storage[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }
};

/// A cluster must sit within one GPC, and GPCs differ in size, so larger clusters leave some SMs out.
int clusters_that_fit(int size, int shared_limit, const Device& device) {
  const void* kernel = occupancy_probe();
  allow_shared_memory(kernel, shared_limit, device.cuda_index);
  const LaunchConfig config({.blocks = size, .threads = 32, .shared_bytes = shared_limit, .cluster = size}, device);
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "counting clusters");
  return clusters;
}

Gpu query(int index) {
  if (index >= device_count()) fail("expected a GPU with index {}, found {} usable GPUs", index, device_count());
  const DeviceScope scope(Device::cuda(index));
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  Gpu result{.name = properties.name,
             .compute = 10 * properties.major + properties.minor,
             .shared_limit = static_cast<int>(properties.sharedMemPerBlockOptin)};
  if (result.compute < 80) fail("expected a GPU of sm_80 or later, found {} (sm_{})", result.name, result.compute);
  result.clusters[1] = properties.multiProcessorCount;
  for (int size = 2; result.is_hopper() && size <= kMaxSplit; ++size) {
    result.clusters[size] = clusters_that_fit(size, result.shared_limit, Device::cuda(index));
  }
  return result;
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

DeviceScope::DeviceScope(const Device& device) {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current GPU");
  if (current == device.cuda_index) return;
  check(cudaSetDevice(device.cuda_index), "selecting the GPU");
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

const Gpu& gpu(int index) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(index);
  return found != known.end() ? found->second : known.emplace(index, query(index)).first->second;
}

void* allocate(size_t bytes, const Device& device) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating memory");
  return data;
}

void release(void* data) noexcept { cudaFree(data); }

void fill(void* data, int byte, size_t bytes, const Device& device) {
  const DeviceScope scope(device);
  check(cudaMemsetAsync(data, byte, bytes, stream_of(device)), "filling memory");
}

void copy(void* to, const void* from, size_t bytes, const Device& device) {
  const DeviceScope scope(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(device)), "copying memory");
  check(cudaStreamSynchronize(stream_of(device)), "waiting for the stream");
}

void launch(const void* kernel, const Launch& shape, const void* params, const Device& device) {
  const DeviceScope scope(device);
  if (shape.shared_bytes > 0) allow_shared_memory(kernel, shape.shared_bytes, device.cuda_index);
  const LaunchConfig config(shape, device);
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace nybble::cuda
