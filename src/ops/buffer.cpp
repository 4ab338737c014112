#include "ops/buffer.h"

#include <cstdlib>

#include "cuda/backend.h"
#include "formats/portable.h"
#include "support/fail.h"

namespace nybble {

int cuda_device_count() {
  if constexpr (cuda::kBuilt) return cuda::device_count();
  return 0;
}

void require_usable(const Device& device) {
  if (!device.is_cuda()) return;
  if constexpr (cuda::kBuilt) {
    cuda::gpu(device.cuda_index);
  } else {
    fail("expected the CPU, found GPU {}: this nybble was built without nvcc", device.cuda_index);
  }
}

Buffer::Buffer(size_t bytes, const Device& device)
    : data_(nullptr, std::free), size_(bytes), device_(device) {
  require_usable(device);
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) {
      data_ = {static_cast<std::byte*>(cuda::allocate(bytes, device)), cuda::release};
      return;
    }
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0) fail("could not allocate {} bytes", bytes);
  data_.reset(static_cast<std::byte*>(memory));
}

void fill_bytes(void* data, int byte, size_t bytes, const Device& device) {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return cuda::fill(data, byte, bytes, device);
  }
  std::memset(data, byte, bytes);
}

void Buffer::fill(int byte) { fill_bytes(data(), byte, size_, device_); }

void Buffer::copy_from(const void* source) { copy_bytes(data(), source, size_, device_); }
void Buffer::copy_to(void* target, size_t bytes) const { copy_bytes(target, data(), bytes, device_); }

void copy_bytes(void* target, const void* source, size_t bytes, const Device& device) {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return cuda::copy(target, source, bytes, device);
  }
  std::memcpy(target, source, bytes);
}

}  // namespace nybble
