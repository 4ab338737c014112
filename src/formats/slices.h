// Parts of a dense matrix, in place.
#pragma once

#include <cstddef>
#include <type_traits>

#include "formats/elements.h"

namespace nybble {

template <class Void>
Void* element_address(const BasicMatrix<Void>& matrix, int64_t row, int64_t col) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(matrix.data) + (row * matrix.stride + col) * size_of(matrix.dtype);
}

template <class Void>
BasicMatrix<Void> row_slice(const BasicMatrix<Void>& matrix, int64_t first, int64_t count) {
  return {element_address(matrix, first, 0), matrix.dtype, count, matrix.cols, matrix.stride};
}

template <class Void>
BasicMatrix<Void> column_slice(const BasicMatrix<Void>& matrix, int64_t first, int64_t count) {
  return {element_address(matrix, 0, first), matrix.dtype, matrix.rows, count, matrix.stride};
}

}  // namespace nybble
