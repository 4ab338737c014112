// The one cuBLASLt call that we make. The library is opened on first use: it is half a gigabyte that most
// runs never need, and a process that holds PyTorch has it loaded already.
#pragma once

#include <library_types.h>

#include <span>

#include "nybble/types.h"

namespace nybble::cuda {

constexpr auto kE2m1Type =
    static_cast<cudaDataType>(33);  // CUDA_R_4F_E2M1, which has a name from CUDA 12.8 on.

/// y = alpha x W^T + beta y with F32 sums. All matrices are row-major.
struct Gemm {
  cudaDataType input_type, output_type;
  int64_t tokens, rows, cols;
  const void* w;
  int64_t w_stride;
  const void* x;
  int64_t x_stride;
  void* y;
  int64_t y_stride;
  float alpha = 1, beta = 0;
  const void* w_scales = nullptr;  // With block scales: E4M3 for each 16 E2M1, or E8M0 for each 32 E4M3.
  const void* x_scales = nullptr;
  const void* bias = nullptr;  // A row in the output's type, aligned to 16 bytes.
};

bool has_blas();

void gemm(const Gemm& problem, std::span<std::byte> workspace, const Device& device);

/// y = addend + x W^T through cuBLASLt. The addend is y itself, one row for all tokens, or empty.
void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y,
                       std::span<std::byte> workspace, const Device& device);

}  // namespace nybble::cuda
