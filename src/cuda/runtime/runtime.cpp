#include "cuda/runtime/runtime.h"

#include <map>
#include <mutex>
#include <set>

#include "cuda/runtime/blas.h"
#include "support/fail.h"

namespace nybble::cuda {
namespace {

/// Shared memory beyond 48 KB has to be allowed, once per kernel and device.
void allow_shared_memory(const void* kernel, int index) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.contains({kernel, index})) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "querying a kernel");
  const int bytes = gpu(index).shared_limit - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  // Otherwise an idle SM may set aside only what this kernel needs, and have no room for the next one beside
  // it.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  allowed.insert({kernel, index});
}

Gpu query(int index) {
  if (index >= visible_devices()) {
    fail("expected a GPU with index {}, found {} usable GPUs", index, visible_devices());
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  Gpu result{.name = properties.name,
             .compute = 10 * properties.major + properties.minor,
             .sms = properties.multiProcessorCount,
             .shared_limit = static_cast<int>(properties.sharedMemPerBlockOptin),
             .has_blas = has_blas};
  if (result.compute < 80) {
    fail("expected a GPU of sm_80 or later, found {} (sm_{})", result.name, result.compute);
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
  // Even if it is current already: a new thread has no context for driver calls until this binds one.
  check(cudaSetDevice(device.cuda_index), "selecting the GPU");
  if (current != device.cuda_index) previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int visible_devices() {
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

std::shared_ptr<const void> capture(const Device& device) {
  if (device.stream == nullptr) return nullptr;  // The default stream cannot be captured.
  const DeviceScope scope(device);
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream_of(device), &status, &id, &graph), "querying the stream");
  if (status != cudaStreamCaptureStatusActive) return nullptr;

  // A thread takes part in one capture after another, so it only has to remember the last.
  using Token = std::shared_ptr<const unsigned long long>;
  thread_local Token::weak_type last;
  Token token = last.lock();
  if (token && *token == id) return token;
  last = token = std::make_shared<unsigned long long>(id);
  const auto destroy = [](void* held) { delete static_cast<Token*>(held); };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Token(token), destroy, 1, cudaUserObjectNoDestructorSync),
        "marking a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "marking a graph");
  return token;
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

void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& device) {
  const DeviceScope scope(device);
  const int size = size_of(from.dtype);
  check(cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size, from.cols * size,
                          from.rows, cudaMemcpyDeviceToDevice, stream_of(device)),
        "copying the input");
}

void launch(const void* kernel, const Launch& shape, const void* params, const Device& device) {
  const DeviceScope scope(device);
  if (shape.shared_bytes > 0) allow_shared_memory(kernel, device.cuda_index);
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
                            stream_of(device),  attributes,          0};
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.overlap) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace nybble::cuda
