#include "ops/buffer.h"

#include "ops/backends.h"

namespace nybble {

void copy_bytes(void* target, const void* source, size_t bytes, const Device& device) {
  if (bytes > 0) backend_of(device).copy(target, source, bytes, device);
}

Buffer::Buffer(size_t bytes, const Device& device) : size_(bytes), device_(device) {
  const Backend& backend = backend_of(device);
  if (bytes > 0) data_ = backend.allocate(bytes, device);
}

void Buffer::fill(int byte) {
  if (size_ > 0) backend_of(device_).fill(data(), byte, size_, device_);
}

void Buffer::copy_from(const void* source) { copy_bytes(data(), source, size_, device_); }
void Buffer::copy_to(void* target, size_t bytes) const { copy_bytes(target, data(), bytes, device_); }

}  // namespace nybble
