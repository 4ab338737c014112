// The vocabulary of the API: errors, number formats, devices and dense matrices.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace nybble {

/// Thrown for bad input and for failures of the device. The library never aborts.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class DType : uint8_t { f32, f16, bf16 };

/// A weight's value is element x block scale x row scale. Blocks run along a row.
enum class Format : uint8_t {
  nvfp4,       ///< E2M1 elements, an E4M3 scale per 16.
  mxfp4,       ///< E2M1 elements, an E8M0 scale per 32.
  mxfp8,       ///< E4M3 elements, an E8M0 scale per 32.
  fp8,         ///< E4M3 elements, no block scales; quantised with a scale per row.
  fp8_tensor,  ///< Stored as `fp8`; quantised with one scale for all rows.
  fp8_block,   ///< E4M3 elements, an F32 scale per 128 x 128.
};

std::string_view name(DType dtype);
std::string_view name(Format format);
Format parse_format(std::string_view name);

/// Where the pointers of a call live and where its work runs. The caller owns the stream.
struct Device {
  int cuda_index = -1;
  void* stream = nullptr;  ///< A cudaStream_t.

  static Device cpu() { return {}; }
  static Device cuda(int index = 0, void* stream = nullptr) { return {index, stream}; }
  bool is_cuda() const { return cuda_index >= 0; }
};

/// Zero on a machine without a GPU or a driver, and in a build without CUDA.
int cuda_device_count();

/// A row-major matrix in the caller's memory.
template <class Void>
struct BasicMatrix {
  Void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = cols;  ///< Elements from one row to the next.

  template <std::same_as<const void> Const>
  operator BasicMatrix<Const>() const {
    return {data, dtype, rows, cols, stride};
  }
};
using Matrix = BasicMatrix<const void>;
using MutableMatrix = BasicMatrix<void>;

}  // namespace nybble
