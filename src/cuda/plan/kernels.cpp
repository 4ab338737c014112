#include "cuda/plan/kernels.h"

#include "ops/validate.h"
#include "support/warn.h"

namespace nybble {
namespace {

// Off Hopper. Expanding costs about as much as 200 more tokens on an A100, and mma.sync with its expansion
// should reach four fifths of cuBLASLt's speed. This is an estimate: we have measured no such card.
constexpr int64_t kMostMmaTokens = 1024;

/// The widest spread of a row's block scales, as a power of two, that a kernel takes.
int widest_spread(Kernel kernel, const LinearArgs& args) {
  constexpr int kF16 = 16;  // Lower blocks would lose bits when expanded to F16.
  const Format format = args.weight.shape.format;
  switch (kernel) {
    case Kernel::prefill_fp8:
      // An MXFP8 block that is 2^10 down still has steps of 2^-7 of its own largest element.
      return format == Format::mxfp4 ? 14 : format == Format::mxfp8 ? 10 : 40;
    case Kernel::prefill_sm80:
    case Kernel::prefill_sm90:
      if (format == Format::fp8_block) return 40;  // Sums in units of the current scale must not overflow.
      [[fallthrough]];
    case Kernel::expand_cublaslt: return args.x.dtype == DType::f16 ? kF16 : kMaxScaleSpread;
    default: return kMaxScaleSpread;
  }
}

bool pairs_in_fp8(const LinearArgs& args) {
  return quantizes(args) && is_fp8(args.activations.mode) &&
         (args.weight.shape.format != Format::nvfp4 || rounds_weight(args));
}

bool pairs_natively(const LinearArgs& args) {
  return quantizes(args) && has_native_form(args.activations.mode) &&
         name(args.activations.mode) == name(args.weight.shape.format);
}

bool is_large(const LinearArgs& args) { return args.x.rows > cuda::kDecodeTokens || args.batch_invariant; }

}  // namespace

InputForm narrowest_form(Activations mode, const cuda::Gpu& gpu) {
  if (gpu.is_hopper() && is_fp8(mode)) return InputForm::e4m3;
  return gpu.is_blackwell() && has_native_form(mode) ? InputForm::native : InputForm::wide;
}

std::string obstacle(Kernel kernel, const LinearArgs& args, const cuda::Gpu& gpu) {
  const auto wrong_gpu = [&](const char* wanted) {
    return formatted("expects {}, found {} (sm_{})", wanted, gpu.name, gpu.compute);
  };
  const auto wrong_pair = [&](const char* wanted) {
    return formatted("expects {}, found a weight in {} and activations {}", wanted,
                     name(args.weight.shape.format),
                     name(quantizes(args) ? args.activations.mode : Activations::automatic));
  };
  const bool native = kernel == Kernel::native_cublaslt, fp8 = kernel == Kernel::prefill_fp8;
  if (name(kernel).starts_with("cpu")) return "expects the CPU, found a GPU";
  if ((fp8 || kernel == Kernel::decode_sm90 || kernel == Kernel::prefill_sm90) && !gpu.is_hopper()) {
    return wrong_gpu("sm_90");
  }
  if (native && !gpu.is_blackwell()) return wrong_gpu("sm_100 or later");
  if (native && !pairs_natively(args)) return wrong_pair("both operands in nvfp4 or both in mxfp8");
  if (fp8 && !pairs_in_fp8(args)) return wrong_pair("E4M3 activations, and w8a8 for a weight in nvfp4");
  if ((native || kernel == Kernel::expand_cublaslt) && args.batch_invariant) {
    return "cannot be batch-invariant: cuBLASLt orders its own sums";
  }
  if (args.weight.scale_spread > widest_spread(kernel, args)) {
    return formatted("expects a row's block scales within 2^{} of each other for {}, found 2^{}",
                     widest_spread(kernel, args), fp8 ? "E4M3" : name(args.x.dtype),
                     args.weight.scale_spread);
  }
  return {};
}

Kernel choose_cpu_kernel(const LinearArgs& args, const cpu::Features& features) {
  switch (args.kernel) {
    case Kernel::automatic:
      return features.avx512 ? Kernel::cpu_avx512 : features.avx2 ? Kernel::cpu_avx2 : Kernel::cpu_portable;
    case Kernel::cpu_portable: return args.kernel;
    case Kernel::cpu_avx2:
    case Kernel::cpu_avx512:
      if (args.kernel == Kernel::cpu_avx2 ? features.avx2 : features.avx512) return args.kernel;
      fail("kernel {} needs instructions that this CPU lacks", name(args.kernel));
    default: fail("kernel {} expects a GPU, found the CPU", name(args.kernel));
  }
}

Kernel choose_portable_kernel(const LinearArgs& args, const cuda::Gpu& gpu) {
  const auto runs = [&](Kernel kernel) { return obstacle(kernel, args, gpu).empty(); };
  if (args.x.rows > kMostMmaTokens && runs(Kernel::expand_cublaslt)) return Kernel::expand_cublaslt;
  if (is_large(args) && runs(Kernel::prefill_sm80)) return Kernel::prefill_sm80;
  if (args.x.rows > kMostDecodeTokens && runs(Kernel::expand_cublaslt)) return Kernel::expand_cublaslt;
  return Kernel::decode_sm80;
}

Kernel choose_gpu_kernel(const LinearArgs& args, const cuda::Gpu& gpu) {
  check_gpu_type(args.x.dtype);
  const auto why_not = [&](Kernel kernel) { return obstacle(kernel, args, gpu); };
  if (args.kernel != Kernel::automatic) {
    if (!why_not(args.kernel).empty()) fail("kernel {} {}", name(args.kernel), why_not(args.kernel));
    return args.kernel;
  }
  if (gpu.is_blackwell() && args.x.rows >= kNativeScaleRows && why_not(Kernel::native_cublaslt).empty()) {
    return Kernel::native_cublaslt;
  }
  if (!gpu.is_hopper()) return choose_portable_kernel(args, gpu);
  if (pairs_in_fp8(args) && (is_large(args) || rounds_weight(args))) {
    if (why_not(Kernel::prefill_fp8).empty()) return Kernel::prefill_fp8;
    const auto [format, rows, cols] = args.weight.shape;
    warn("a {} x {} weight in {} is multiplied in 16 bits, which is exact but slower: kernel prefill_fp8 {}",
         rows, cols, name(format), why_not(Kernel::prefill_fp8));
  }
  if (is_large(args) && why_not(Kernel::prefill_sm90).empty()) return Kernel::prefill_sm90;
  const bool expands = args.x.rows > kMostDecodeTokens && why_not(Kernel::expand_cublaslt).empty();
  return expands ? Kernel::expand_cublaslt : Kernel::decode_sm90;
}

}  // namespace nybble
