#include "cuda/plan/kernels.h"

#include <algorithm>

#include "cuda/plan/decode.h"
#include "cuda/plan/groups.h"
#include "formats/packed.h"
#include "support/fail.h"
#include "support/warn.h"

namespace nybble::cuda {
namespace {

// Off Hopper. Expanding costs about as much as 200 more tokens on an A100, and mma.sync with its expansion
// should reach four fifths of cuBLASLt's speed. This is an estimate: we have measured no such card.
constexpr int64_t kMaxMmaTokens = 1024;

// Where no prefill kernel can run, decode takes a launch for each 16 tokens. Past five, expanding costs less.
constexpr int64_t kMaxDecodeTokens = 5 * kDecodeTokens;

int any_spread(Format /*format*/, DType /*dtype*/) { return kMaxScaleSpread; }

/// Lower blocks would lose bits when expanded to F16.
int expanded_spread(Format /*format*/, DType dtype) { return dtype == DType::f16 ? 16 : kMaxScaleSpread; }

/// With F32 block scales, sums in units of the current scale must not overflow.
int prefill_spread(Format format, DType dtype) {
  return format == Format::fp8_block ? 40 : expanded_spread(format, dtype);
}

/// An MXFP8 block that is 2^10 down still has steps of 2^-7 of its own largest element.
int e4m3_spread(Format format, DType /*dtype*/) {
  return format == Format::mxfp4 ? 14 : format == Format::mxfp8 ? 10 : 40;
}

bool pairs_in_fp8(const LinearArgs& args) {
  return quantizes(args) && is_fp8(args.activations.mode) &&
         (args.weight.shape.format != Format::nvfp4 || rounds_weight(args));
}

bool pairs_natively(const LinearArgs& args) {
  return quantizes(args) && has_native_form(args.activations.mode) &&
         args.activations.mode == mode_like(args.weight.shape.format);
}

/// With more tokens, repeating their rounding in every CTA costs as much as a launch. A rounded
/// copy of the weight needs that launch behind it, since the kernel reads weights early.
bool holds_input(const LinearArgs& args) {
  return !args.batch_invariant && !rounds_weight(args) && args.x.rows <= 2 && can_hold(args.x);
}

/// These kernels have at most 80 registers, which test_machine_code.py checks. With more tokens, the few
/// warps that fit beside them take longer than a launch on half of every SM.
bool fits_beside_transform(const LinearArgs& args, const Transform& transform) {
  const Format format = args.weight.shape.format;
  return args.x.rows <= 3 && args.x.dtype == DType::bf16 && format != Format::fp8_block && format != kPlain &&
         !quantizes(args) && fits_registers(transform);
}

constexpr KernelTraits decoding(Kernel id) {
  const bool hopper = id == Kernel::decode_sm90;
  return {.id = id,
          .rounds_x = hopper ? holds_input : nullptr,
          .can_leave_room = hopper ? fits_beside_transform : nullptr,
          .joined_tokens = kDecodeTokens,
          .epilogue_tokens = kDecodeTokens};
}

constexpr GpuKernel kGpuKernels[] = {
    {decoding(Kernel::decode_sm90), Generation::hopper, false, any_spread},
    {decoding(Kernel::decode_sm80), Generation::any, false, any_spread},
    {{.id = Kernel::prefill_sm90, .can_read = has_aligned_rows, .joined_tokens = INT64_MAX},
     Generation::hopper,
     false,
     prefill_spread},
    {{.id = Kernel::prefill_fp8, .form = InputForm::e4m3, .rounds_weight = true, .joined_tokens = INT64_MAX},
     Generation::hopper,
     false,
     e4m3_spread,
     pairs_in_fp8,
     "E4M3 activations, and w8a8 for a weight in nvfp4"},
    {{.id = Kernel::prefill_sm80, .can_read = has_whole_chunks}, Generation::any, false, prefill_spread},
    {{.id = Kernel::expand_cublaslt}, Generation::any, true, expanded_spread},
    // It has not run on its hardware, so it is never chosen unless it is asked for.
    {{.id = Kernel::native_cublaslt, .form = InputForm::native},
     Generation::blackwell,
     true,
     any_spread,
     pairs_natively,
     "both operands in nvfp4 or both in mxfp8"},
};

}  // namespace

std::string GpuKernel::why_not(const LinearArgs& args, const Gpu& gpu) const {
  const Format format = args.weight.shape.format;
  if ((generation == Generation::hopper && !gpu.is_hopper()) ||
      (generation == Generation::blackwell && !gpu.is_blackwell())) {
    return formatted("expects {}, found {} (sm_{})",
                     generation == Generation::hopper ? "sm_90" : "sm_100 or later", gpu.name, gpu.compute);
  }
  if (takes != nullptr && !takes(args)) {
    return formatted("expects {}, found a weight in {} and activations {}", operands, name(format),
                     name(quantizes(args) ? args.activations.mode : Activations::automatic));
  }
  if (uses_blas && args.batch_invariant) return "cannot be batch-invariant: cuBLASLt orders its own sums";
  if (const int widest = widest_spread(format, args.x.dtype); args.weight.scale_spread > widest) {
    return formatted("expects a row's block scales within 2^{} of each other for {}, found 2^{}", widest,
                     form == InputForm::e4m3 ? "E4M3" : name(args.x.dtype), args.weight.scale_spread);
  }
  return {};
}

const GpuKernel& row_of(Kernel kernel) {
  const auto* found = std::ranges::find(kGpuKernels, kernel, &GpuKernel::id);
  if (found == std::end(kGpuKernels)) fail("kernel {} expects the CPU, found a GPU", name(kernel));
  return *found;
}

Kernel choose_kernel(const LinearArgs& args, const Gpu& gpu) {
  using enum Kernel;
  check_type(args.x.dtype);
  const auto why_not = [&](Kernel kernel) { return row_of(kernel).why_not(args, gpu); };
  const auto runs = [&](Kernel kernel) { return why_not(kernel).empty(); };
  if (args.kernel != automatic) {
    if (!runs(args.kernel)) fail("kernel {} {}", name(args.kernel), why_not(args.kernel));
    return args.kernel;
  }
  const bool hopper = gpu.is_hopper(), is_large = args.x.rows > kDecodeTokens || args.batch_invariant;
  if (hopper && pairs_in_fp8(args) && (is_large || rounds_weight(args))) {
    if (runs(prefill_fp8)) return prefill_fp8;
    const auto [format, rows, cols] = args.weight.shape;
    warn("a {} x {} weight in {} is multiplied in 16 bits, which is exact but slower: kernel prefill_fp8 {}",
         rows, cols, name(format), why_not(prefill_fp8));
  }
  const auto expands = [&] {
    if (!runs(expand_cublaslt)) return false;
    if (!gpu.has_blas())
      warn("found no cuBLASLt of the CUDA version that built nybble, so prompts are slower");
    return gpu.has_blas();
  };
  if (!hopper && args.x.rows > kMaxMmaTokens && expands()) return expand_cublaslt;
  if (const Kernel prefill = hopper ? prefill_sm90 : prefill_sm80; is_large && runs(prefill)) return prefill;
  if (args.x.rows > kMaxDecodeTokens && expands()) return expand_cublaslt;
  return hopper ? decode_sm90 : decode_sm80;
}

bool decodes_plain(const LinearArgs& args, const Gpu& gpu) {
  return gpu.is_hopper() && args.x.rows <= kDecodeTokens && !args.batch_invariant &&
         args.weight.shape.cols % kAtomCols == 0 && reinterpret_cast<uintptr_t>(args.weight.data) % 16 == 0;
}

void check_type(DType dtype) {
  if (dtype == DType::f32) fail("expected bf16 or f16 activations on a GPU, found f32");
}

InputForm shared_form(Activations mode, const Gpu& gpu) {
  if (gpu.is_hopper() && is_fp8(mode)) return InputForm::e4m3;
  return gpu.is_blackwell() && has_native_form(mode) ? InputForm::native : InputForm::wide;
}

int widest_spread(const LinearArgs& args, const Gpu& gpu) {
  int widest = kMaxScaleSpread;
  for (const GpuKernel& kernel : kGpuKernels) {
    if (kernel.why_not(args, gpu).empty())
      widest = std::min(widest, kernel.widest_spread(args.weight.shape.format, args.x.dtype));
  }
  return widest;
}

}  // namespace nybble::cuda
