// Argument checks that the operations share.
#pragma once

#include "formats/shape.h"
#include "ops/backends.h"
#include "support/fail.h"

namespace nybble {

inline void check_layout(const char* what, const Matrix& matrix, int64_t rows, int64_t cols) {
  if (matrix.rows != rows || matrix.cols != cols || rows < 0) {
    fail("expected {} of shape [{}, {}], found [{}, {}]", what, rows, cols, matrix.rows, matrix.cols);
  }
  if (matrix.stride < cols) {
    fail("expected {} to have a stride of {} or more, found {}", what, cols, matrix.stride);
  }
}

inline bool is_given(const Matrix& matrix) { return matrix.data != nullptr || matrix.rows != 0; }

inline void check_pointer(const char* what, const void* pointer, size_t alignment = 1) {
  if (pointer == nullptr) fail("expected memory for {}, found a null pointer", what);
  if (reinterpret_cast<uintptr_t>(pointer) % alignment != 0) {
    fail("expected {} to be aligned to {} bytes, found it at {}", what, alignment, pointer);
  }
}

/// Shape, type and memory.
inline void check_matrix(const char* what, const Matrix& matrix, int64_t rows, int64_t cols, DType dtype) {
  check_layout(what, matrix, rows, cols);
  if (matrix.dtype != dtype)
    fail("expected {} in the input's type, {}; found {}", what, name(dtype), name(matrix.dtype));
  if (rows > 0) check_pointer(what, matrix.data, size_of(dtype));
}

inline void check_input(const Matrix& x, const Device& device) {
  if (x.cols < 1 || greater(x.rows, x.cols) > kMaxDimension) {
    fail("expected an input with channels, and at most {} of them or of tokens; found [{}, {}]",
         kMaxDimension, x.rows, x.cols);
  }
  check_layout("the input", x, x.rows, x.cols);
  backend_of(device).check_type(x.dtype);
}

/// Columns of one matrix interleave without overlapping.
inline bool overlap(Matrix a, Matrix b) {
  if (a.data == nullptr || b.data == nullptr || a.rows == 0 || b.rows == 0) return false;
  if (std::less{}(b.data, a.data)) std::swap(a, b);
  const auto gap =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(b.data) - reinterpret_cast<uintptr_t>(a.data)) /
      size_of(a.dtype);
  if (gap >= (a.rows - 1) * a.stride + a.cols) return false;
  return a.stride != b.stride || gap % a.stride < a.cols || gap % a.stride + b.cols > a.stride;
}

}  // namespace nybble
