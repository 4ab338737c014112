// The table of CPU kernels: one for each instruction set.
#pragma once

#include "backend/kernel.h"
#include "cpu/isa/interface.h"

namespace nybble::cpu {

/// Plain data, so that tests can describe a processor that is not there.
struct Features {
  bool avx2 = false;    // With FMA and F16C.
  bool avx512 = false;  // F, BW and DQ.
  bool amx = false;     // With BF16 and AVX-512, and the system lets this process use it.
  bool neon = false;    // With dot products.
};

Features features();

struct CpuKernel : KernelTraits {
  bool Features::* needs;  // Null if it runs anywhere.
  Loops (*loops)(const Operands& operands);

  /// Empty if it can run.
  std::string_view why_not(const Features& found) const {
    return needs == nullptr || found.*needs ? "" : "needs instructions that this CPU lacks";
  }
};

/// For `automatic`, the widest that can run. Throws, with the reason, for another that cannot.
const CpuKernel& choose_kernel(Kernel wanted, const Features& features);

}  // namespace nybble::cpu
