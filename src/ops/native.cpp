#include "ops/native.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>

#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/passes.h"
#include "ops/staged_operands.h"
#include "ops/weight.h"
#include "quant/repack.h"
#include "support/warn.h"

namespace nybble {
namespace {

constexpr int64_t kTrialTokens = 200;  // A whole tile of scales and part of one.

/// Magnitudes differ from run to run of 16, so that a scale in the wrong place shows.
Buffer random_matrix(int64_t count, DType dtype, const Device& device) {
  std::minstd_rand next(count);
  std::vector<uint16_t> values(count);
  float size = 1;
  for (int64_t i = 0; i < count; ++i) {
    if (i % 16 == 0) size = pow2(-13 - static_cast<int>(next() % 5));
    const float value = (static_cast<float>(next() % 2047) - 1023) * size;
    values[i] = dtype == DType::f16 ? encode_f16(value) : encode_bf16(value);
  }
  Buffer buffer(2 * count, device);
  buffer.copy_from(values.data());
  return buffer;
}

Buffer random_weight(const WeightShape& shape, const Device& device, PackedWeight& packed) {
  const Buffer dense = random_matrix(shape.rows * shape.cols, DType::bf16, device);
  return quantize_and_pack({dense.data(), DType::bf16, shape.rows, shape.cols}, shape.format, device, packed);
}

std::string disagreement(const std::vector<float>& found, const std::vector<float>& expected, int64_t rows) {
  const float largest = std::abs(std::ranges::max(expected, {}, [](float value) { return std::abs(value); }));
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    // Both multiply the same values, so they differ by the order of their sums and by one rounding.
    if (std::abs(found[i] - expected[i]) <= std::abs(expected[i]) / 128 + largest / 1024) continue;
    return formatted("expected {} for token {} and row {}, found {}", expected[i], i / rows, i % rows,
                     found[i]);
  }
  return {};
}

}  // namespace

void for_each_native_gemm(const Product& args, std::byte* workspace,
                          const std::function<void(const cuda::NativeGemm&)>& multiply) {
  const WeightShape& shape = args.weight.shape;
  const cuda::ExpandPlan plan = plan_native(shape, args.x.rows);
  const int64_t cols = padded_channels(shape.cols), row_bytes = code_bytes(shape.format, cols);
  std::byte* scales = workspace + plan.piece_rows * row_bytes;
  for (int64_t row = 0; row < shape.rows; row += plan.piece_rows) {
    const int64_t rows = std::min(plan.piece_rows, round_up(shape.rows - row, kNativeScaleRows));
    const auto copy = [&](const auto& pass) { run_pass(pass, rows, cols / kAtomCols, args.device); };
    shape.format == Format::nvfp4
        ? copy(NativeWeightPass<Format::nvfp4>{args.weight, row, workspace, scales})
        : copy(NativeWeightPass<Format::mxfp8>{args.weight, row, workspace, scales});
    for (int64_t token = 0; token < args.x.rows; token += plan.piece_tokens) {
      multiply({.first_token = token,
                .tokens = std::min(plan.piece_tokens, args.x.rows - token),
                .first_row = row,
                .rows = rows,
                .cols = cols,
                .w = workspace,
                .w_scales = scales,
                .x = static_cast<const std::byte*>(args.x.data) + token * row_bytes,
                .x_scales = args.block_scales + native_scale_index(token, 0, cols / block_size(shape.format)),
                .alpha = native_unit(shape.format),
                .sums = reinterpret_cast<float*>(workspace + plan.term_bytes),
                .workspace = {workspace + plan.term_bytes + plan.sums_bytes, plan.blas_bytes}});
    }
  }
}

std::string hold_trial(const LinearArgs& like, const std::function<void(const LinearArgs&)>& candidate) try {
  const auto [format, rows, cols] = like.weight.shape;
  const DType dtype = like.x.dtype;
  LinearArgs args{.device = like.device, .activations = {like.activations.mode}};
  const Buffer weight = random_weight(like.weight.shape, like.device, args.weight);
  const Buffer x = random_matrix(kTrialTokens * cols, dtype, like.device);
  Buffer y(kTrialTokens * rows * 2, like.device);
  args.x = {x.data(), dtype, kTrialTokens, cols}, args.y = {y.data(), dtype, kTrialTokens, rows};
  const auto result_of = [&](const std::function<void(const LinearArgs&)>& run) {
    y.fill(0xFF);
    run(args);
    std::vector<uint16_t> codes(y.size() / 2);
    y.copy_to(codes.data(), y.size());
    std::vector<float> values(codes.size());
    read_floats({codes.data(), dtype, 1, std::ssize(codes)}, 0, 0, std::ssize(codes), values.data());
    return values;
  };
  const std::vector<float> expected = result_of([](LinearArgs portable) {
    portable.kernel = portable.device.is_cuda() ? Kernel::prefill_sm80 : Kernel::cpu_portable;
    linear(portable, Buffer(plan_linear(portable).workspace_bytes, portable.device).span());
  });
  return disagreement(result_of(candidate), expected, args.y.cols);
} catch (const Error& error) {
  return error.what();
}

#if NYBBLE_CUDA
bool native_passes_trial(const LinearArgs& args) {
  static std::mutex mutex;
  static std::map<std::tuple<Format, int64_t, int64_t, DType, int>, bool> verdicts;
  const std::lock_guard lock(mutex);
  const auto [format, rows, cols] = args.weight.shape;
  const std::tuple key{format, rows, cols, args.x.dtype, args.device.cuda_index};
  if (const auto known = verdicts.find(key); known != verdicts.end()) return known->second;

  const bool capturing = cuda::is_capturing(args.device);
  const auto natively = [](const LinearArgs& trial) {
    const StagedOperands staged(trial, Kernel::native_cublaslt);
    const Buffer workspace(staged.bytes() + plan_native(trial.weight.shape, trial.x.rows).workspace_bytes(),
                           trial.device);
    const Product product = staged.prepare(trial, workspace.data());
    for_each_native_gemm(product, workspace.data() + staged.bytes(),
                         [&](const cuda::NativeGemm& piece) { cuda::native_gemm(product, piece); });
  };
  const std::string fault =
      capturing ? "it must be planned once before a graph is captured" : hold_trial(args, natively);
  if (!fault.empty()) {
    warn(
        "a {} x {} weight in {} runs on the portable kernels, since native_cublaslt did not pass its trial: "
        "{}",
        rows, cols, name(format), fault);
  }
  if (!capturing) verdicts[key] = fault.empty();
  return fault.empty();
}
#endif

}  // namespace nybble
