#include "cpu/kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "support/fail.h"

namespace nybble::cpu {
namespace {

constexpr KernelTraits traits(Kernel id) { return {.id = id, .joined_tokens = INT64_MAX}; }

/// The fastest comes first.
constexpr CpuKernel kCpuKernels[] = {
#ifdef __x86_64__
    {traits(Kernel::cpu_avx512), &Features::avx512, avx512_loops},
    {traits(Kernel::cpu_avx2), &Features::avx2, avx2_loops},
#elif defined(__aarch64__)
    {traits(Kernel::cpu_neon), &Features::neon, neon_loops},
#endif
    {traits(Kernel::cpu_portable), nullptr, portable_loops},
};

}  // namespace

Features features() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return {avx2, avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")};
#elif defined(__aarch64__)
  return {.neon = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0};
#else
  return {};
#endif
}

const CpuKernel& choose_kernel(Kernel wanted, const Features& features) {
  for (const CpuKernel& kernel : kCpuKernels) {
    const std::string_view reason = kernel.why_not(features);
    if (reason.empty() && (wanted == kernel.id || wanted == Kernel::automatic)) return kernel;
    if (wanted == kernel.id) fail("kernel {} {}", name(wanted), reason);
  }
  fail("kernel {} expects a GPU or another processor, found this CPU", name(wanted));
}

}  // namespace nybble::cpu
