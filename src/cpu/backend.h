// What the rest of the library sees of the CPU kernels.
#pragma once

#include "quant/product.h"

namespace nybble::cpu {

struct Features {
  bool avx2 = false;    // With FMA and F16C.
  bool avx512 = false;  // F, BW and DQ.
};

Features features();
size_t workspace_bytes(const LinearArgs& args);

/// Runs on OpenMP's threads, which are PyTorch's too. The result does not depend on their number.
void linear(const Product& args, Kernel kernel, float* workspace);

}  // namespace nybble::cpu
