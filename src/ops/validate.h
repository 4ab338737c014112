// Argument checks that the operations share.
#pragma once

#include "formats/format.h"
#include "support/fail.h"

namespace nybble {

constexpr int64_t kMaxDimension = (1 << 30) - 1;  // Kernels index rows and columns in 32 bits.

inline void check_shape(const WeightShape& shape) {
  const std::string_view format = name(shape.format);
  if (shape.rows < 1 || shape.cols < 1 || shape.rows > kMaxDimension || shape.cols > kMaxDimension) {
    fail("expected a weight with 1 to {} rows and columns, found {} x {}", kMaxDimension, shape.rows,
         shape.cols);
  }
  if (shape.cols % block_size(shape.format) != 0) {
    fail("{} expects a multiple of {} columns, found {}", format, block_size(shape.format), shape.cols);
  }
}

inline void check_layout(const char* what, const Matrix& matrix, int64_t rows, int64_t cols) {
  if (matrix.rows != rows || matrix.cols != cols || rows < 0) {
    fail("expected {} of shape [{}, {}], found [{}, {}]", what, rows, cols, matrix.rows, matrix.cols);
  }
  if (matrix.stride < cols) {
    fail("expected {} to have a stride of {} or more, found {}", what, cols, matrix.stride);
  }
}

inline void check_gpu_type(DType dtype) {
  if (dtype == DType::f32) fail("expected bf16 or f16 activations on a GPU, found f32");
}

inline void check_pointer(const char* what, const void* pointer, size_t alignment = 1) {
  if (pointer == nullptr) fail("expected memory for {}, found a null pointer", what);
  if (reinterpret_cast<uintptr_t>(pointer) % alignment != 0) {
    fail("expected {} to be aligned to {} bytes, found it at {}", what, alignment, pointer);
  }
}

}  // namespace nybble
