// Descriptions of tensors for Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <array>

namespace nybble::cuda {

/// Dimensions run from the innermost, and one of size 0 is absent. What a box has outside the tensor is read
/// as zeros, and not written.
struct TensorBoxes {
  const void* data;
  int element_bytes;  // 2 or 8.
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> pitches;  // Bytes, of the outer dimensions.
  std::array<int, 4> box;
  bool swizzled = false;    // In shared memory, in rows of 128 bytes.
  bool prefetches = false;  // Whole 256-byte pieces come into L2.
};

/// The device must be current.
CUtensorMap tensor_map(const TensorBoxes& tensor);

}  // namespace nybble::cuda
