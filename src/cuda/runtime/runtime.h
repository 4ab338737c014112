// The CUDA runtime as the rest of the back end uses it: errors, devices, memory and launches.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>

#include "cuda/plan/decode.h"

namespace nybble {
struct AnyPass;
}

namespace nybble::cuda {

/// Throws an Error that says what we were `doing`.
void check(cudaError_t status, const char* doing);

/// Makes a device current, and puts the caller's back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = -1;  // Stays negative if nothing changed.
};

inline cudaStream_t stream_of(const Device& device) { return static_cast<cudaStream_t>(device.stream); }

/// Zero without a GPU or a driver.
int visible_devices();

/// As Backend::capture().
std::shared_ptr<const void> capture(const Device& device);

void* allocate(size_t bytes, const Device& device);
void release(void* data) noexcept;
void fill(void* data, int byte, size_t bytes, const Device& device);

/// Either side may be on the host. Waits for the stream.
void copy(void* to, const void* from, size_t bytes, const Device& device);

/// Only enqueues the copy.
void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& device);

void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces, const Device& device);

struct Launch {
  int blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool overlap = false;  // Programmatic dependent launch: the kernel must execute griddepcontrol.wait.
};

/// A short kernel between decode launches on Hopper takes their place, half of every SM, so that the next one
/// again finds one free place on each. Its spare CTAs must wait for the previous kernel.
inline Launch between_decodes(Launch shape, const Gpu& gpu) {
  shape.overlap = gpu.is_hopper();
  if (!gpu.is_hopper()) return shape;
  shape.blocks = std::max(shape.blocks, gpu.sms / shape.cluster * shape.cluster);
  shape.shared_bytes = std::max(shape.shared_bytes, kDecodeSharedBytes);
  return shape;
}

/// Between prefill launches, a small grid asks for memory that it does not use. Or all its CTAs would crowd
/// onto the first few SMs to come free.
inline Launch between_prefills(Launch shape, const Gpu& gpu) {
  shape.overlap = gpu.is_hopper();
  if (!gpu.is_hopper() || shape.blocks > 2 * gpu.sms) return shape;
  const bool has_whole_sms = shape.blocks <= gpu.sms && shape.cluster == 1;
  shape.shared_bytes =
      std::max(shape.shared_bytes, has_whole_sms ? kBalancingSharedBytes : kDecodeSharedBytes);
  return shape;
}

inline Launch between_products(const Launch& shape, int64_t tokens, const Gpu& gpu) {
  return tokens <= kDecodeTokens ? between_decodes(shape, gpu) : between_prefills(shape, gpu);
}

/// Launches a kernel that takes one struct.
void launch(const void* kernel, const Launch& shape, const void* params, const Device& device);

}  // namespace nybble::cuda
