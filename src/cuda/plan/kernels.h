// The table of GPU kernels, and the choice among them. Like all planning, it is a pure function of the call
// and a description of the GPU.
#pragma once

#include "backend/kernel.h"
#include "cuda/plan/gpu.h"

namespace nybble::cuda {

enum class Generation : uint8_t { any, hopper, blackwell };

struct GpuKernel : KernelTraits {
  Generation generation;
  bool uses_blas;

  /// The widest spread of a row's block scales, as a power of two, for which it is exact.
  int (*widest_spread)(Format format, DType dtype);

  /// Null if it multiplies any weight by any activations. Otherwise `operands` says in words which it takes.
  bool (*takes)(const LinearArgs& args) = nullptr;
  const char* operands = nullptr;

  /// Empty if it can run the call.
  std::string why_not(const LinearArgs& args, const Gpu& gpu) const;
};

/// Throws for a kernel of another back end.
const GpuKernel& row_of(Kernel kernel);

/// Throws, with the reason, if `args` forces a kernel that cannot run the call.
Kernel choose_kernel(const LinearArgs& args, const Gpu& gpu);

/// Whether `decode_sm90` takes a weight that is kPlain.
bool decodes_plain(const LinearArgs& args, const Gpu& gpu);

// As in Backend.
void check_type(DType dtype);
InputForm shared_form(Activations mode, const Gpu& gpu);
int widest_spread(const LinearArgs& args, const Gpu& gpu);

}  // namespace nybble::cuda
