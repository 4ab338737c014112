// A fixture that runs one kernel, and the comparison of its results with the FP64 product.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/kernels.h"
#include "cuda/plan/gpu.h"
#include "ops/input.h"
#include "quant/reference.h"
#include "support.h"

namespace nybble::test {

using Launcher = std::function<void(const LinearArgs&)>;

/// Allows one rounding to the output type, and F32 rounding in the sums.
inline testing::AssertionResult matches(const Dense& y, const ReferenceProduct& expected,
                                        double sum_error = 0x1p-19) {
  const double rounding = y.dtype == DType::bf16 ? 0x1p-8 : y.dtype == DType::f16 ? 0x1p-11 : 0x1p-24;
  const double subnormal_step = y.dtype == DType::f16 ? 0x1p-25 : 0;
  for (int64_t i = 0; i < y.rows * y.cols; ++i) {
    const double found = y.at(i / y.cols, i % y.cols), exact = expected.values[i];
    const double allowed = std::abs(exact) * rounding + subnormal_step + expected.magnitudes[i] * sum_error;
    if (std::abs(found - exact) <= allowed) continue;
    return testing::AssertionFailure() << "token " << i / y.cols << ", row " << i % y.cols << ": expected "
                                       << exact << ", found " << found;
  }
  return testing::AssertionSuccess();
}

inline Dense identity(DType dtype, int64_t size) {
  Dense x(dtype, size, size);
  x.fill(0);
  for (int64_t i = 0; i < size; ++i) x.set(i, i, 1);
  return x;
}

/// The values that a mode turns `x` into, in F32.
inline Dense rounded(const Dense& x, const ActivationOptions& options) {
  if (options.mode == Activations::automatic) return x;
  const InputLayout layout{InputForm::wide, options.mode, x.dtype, x.rows, x.cols};
  const Buffer buffer(layout.bytes(), Device::cpu());
  quantize_into(x.view(), layout, options.scale, buffer.data(), Device::cpu());
  Dense values(DType::f32, x.rows, x.cols);
  for (int64_t token = 0; token < x.rows; ++token) {
    auto* row = reinterpret_cast<float*>(values.bytes.data()) + token * x.cols;
    read_floats({buffer.data(), x.dtype, x.rows, x.cols, padded_channels(x.cols)}, token, 0, x.cols, row);
    for (int64_t k = 0; k < x.cols; ++k) row[k] *= load<float>(buffer.data() + layout.token_scales(), token);
  }
  return values;
}

/// An NVFP4 weight as `w8a8` rounds it.
inline HostWeight in_e4m3(const HostWeight& weight) {
  const auto [format, rows, cols] = weight.shape;
  HostWeight result({Format::fp8, rows, cols});
  result.divide = weight.divide;
  for (int64_t row = 0; row < rows; ++row) {
    float largest = 0x1p-9;
    for (int64_t k = 0; k < cols; k += 16) largest = std::max(largest, block_scale_at(weight.view(), row, k));
    float lift = 0x1p-3;
    while (largest * lift * 2 <= kE4m3Max / 8) lift *= 2;
    result.row_scales[row] = weight.divide ? weight.row_scales[row] * lift : weight.row_scales[row] / lift;
    for (int64_t k = 0; k < cols; ++k) {
      result.codes[row * cols + k] =
          encode_e4m3(element_at(weight.view(), row, k) * block_scale_at(weight.view(), row, k) * lift);
    }
  }
  return result;
}

inline std::string kernel_name(const testing::TestParamInfo<Kernel>& info) {
  return std::string(name(info.param));
}

/// What this machine lacks for a kernel, if anything. It does not ask the planners, whose errors must fail a
/// test.
inline std::string_view missing_hardware(Kernel kernel) {
  using enum Kernel;
  if (kernel == cpu_portable) return "";
  if (kernel == cpu_avx2) return cpu::features().avx2 ? "" : "needs AVX2";
  if (kernel == cpu_avx512) return cpu::features().avx512 ? "" : "needs AVX-512";
  if (kernel == cpu_amx) return cpu::features().amx ? "" : "needs AMX";
  if (kernel == cpu_neon) return cpu::features().neon ? "" : "needs Arm with dot products";
  if (cuda_device_count() == 0) return "needs a GPU";
  if (kernel == native_cublaslt) return cuda::gpu(0).is_blackwell() ? "" : "needs Blackwell";
  const bool for_hopper = kernel == decode_sm90 || kernel == prefill_sm90 || kernel == prefill_fp8;
  return for_hopper && !cuda::gpu(0).is_hopper() ? "needs Hopper" : "";
}

class Linear : public testing::TestWithParam<Kernel> {
 protected:
  void SetUp() override {
    if (const std::string_view reason = missing_hardware(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  }

  static Device device() { return name(GetParam()).starts_with("cpu") ? Device::cpu() : Device::cuda(); }

  static std::vector<DType> dtypes() {
    if (device().is_cuda()) return {DType::bf16, DType::f16};
    return {DType::bf16, DType::f16, DType::f32};
  }

  /// The workspace starts misaligned and full of NaN, and so do the gaps around y, which must stay so.
  static void launch(const LinearArgs& args) {
    Buffer workspace(plan_linear(args).workspace_bytes + 1, args.device);
    workspace.fill(0xFF);
    linear(args, workspace.span().subspan(1));
  }

  /// Quantises the input first, and hides it from the call.
  static Launcher beforehand(const ActivationOptions& options) {
    return [=](LinearArgs args) {
      Buffer buffer(quantized_input_bytes(args.x, options.mode, args.device), args.device);
      buffer.fill(0xFF);
      args.activations = options,
      args.quantized = quantize_input(args.x, options, buffer.data(), args.device);
      args.x.data = nullptr;
      launch(args);
    };
  }

  static Dense run(const PackedWeight& weight, const Dense& x, const Dense* bias = nullptr,
                   const Launcher& launcher = launch) {
    const int gap = weight.shape.rows % 8 == 0 ? 8 : 5,
              offset = gap == 8 ? 8 : 3;  // Aligned, or as badly as can be.
    Dense y(x.dtype, x.rows, weight.shape.rows, gap, offset);
    const Buffer x_memory = upload(x.bytes, device()), y_memory = upload(y.bytes, device());
    const Buffer bias_memory = upload(bias != nullptr ? bias->bytes : Bytes(), device());
    launcher({weight, x.view_of(x_memory.data()), y.view_of(y_memory.data()),
              bias != nullptr ? bias->view_of(bias_memory.data()) : Matrix{}, device(), GetParam()});
    y.bytes = download(y_memory);
    Dense gaps = y;
    EXPECT_EQ(gaps.fill(0).bytes, Dense(y.dtype, y.rows, y.cols, gap, offset).fill(0).bytes)
        << "wrote outside y";
    return y;
  }

  static testing::AssertionResult is_right(const HostWeight& weight, const Dense& x,
                                           const Dense* bias = nullptr) {
    // That path holds a weight with an F32 block scale as the sum of two 16-bit terms.
    const bool two_terms = GetParam() == Kernel::expand_cublaslt && weight.shape.format == Format::fp8_block;
    const ReferenceProduct expected =
        reference_linear(weight.view(), x.view(), bias != nullptr ? bias->view() : Matrix{});
    return matches(run(pack_on(device(), weight).weight, x, bias), expected, two_terms ? 0x1p-16 : 0x1p-19)
           << " (" << name(weight.shape.format) << " " << weight.shape.rows << " x " << weight.shape.cols
           << ", " << x.rows << " tokens of " << name(x.dtype) << ")";
  }
};

}  // namespace nybble::test
