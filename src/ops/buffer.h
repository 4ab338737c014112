// Owned memory on any device, for load-time scratch, tools and tests.
#pragma once

#include <memory>
#include <span>

#include "nybble/types.h"

namespace nybble {

/// Either side may be on the host. Waits for the stream.
void copy_bytes(void* target, const void* source, size_t bytes, const Device& device);

class Buffer {
 public:
  /// Aligned to 256 bytes, with unspecified contents. Copies share the memory.
  Buffer(size_t bytes, const Device& device);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }
  std::span<std::byte> span() const { return {data(), size_}; }

  void fill(int byte);

  /// The other side is on the host or on the same device. Both wait for the stream.
  void copy_from(const void* source);
  void copy_to(void* target, size_t bytes) const;

 private:
  std::shared_ptr<std::byte> data_;
  size_t size_;
  Device device_;
};

}  // namespace nybble
