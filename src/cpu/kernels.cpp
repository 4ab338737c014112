#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "support/fail.h"

namespace nybble::cpu {
namespace {

/// The driver does that as it lays the input out, which spares a pass through memory.
bool rounds_input(const LinearArgs& args) { return args.activations.mode == Activations::int8; }

constexpr KernelTraits traits(Kernel id) {
  return {.id = id, .rounds_x = rounds_input, .joined_tokens = INT64_MAX};
}

/// The fastest comes first.
constexpr CpuKernel kCpuKernels[] = {
#ifdef __x86_64__
    {traits(Kernel::cpu_amx), &Features::amx, amx_loops},
    {traits(Kernel::cpu_avx512), &Features::avx512, avx512_loops},
    {traits(Kernel::cpu_avx2), &Features::avx2, avx2_loops},
#elif defined(__aarch64__)
    {traits(Kernel::cpu_neon), &Features::neon, neon_loops},
#endif
    {traits(Kernel::cpu_portable), nullptr, portable_loops},
};

#ifdef __x86_64__
/// Linux saves the tiles only of a process that has asked for them.
bool gets_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned unused = 0, bits = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &bits);
  return (bits & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

Features features() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  static const bool kAmx = avx512 && gets_amx();
  return {avx2, avx512, kAmx};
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
