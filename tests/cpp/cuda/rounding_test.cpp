// The launch that rounds an input between two decode launches. It has a kernel for each mode.
#include "../support/steps.h"
#include "cuda/produce/launch.h"

namespace nybble::test {
namespace {

class RoundInStep : public Steps {
 protected:
  /// In every mode, against the CPU's rounding of `normed`.
  void expect_modes(const Dense& x, const SplitNorm& norm, const Dense& normed) {
    const Matrix input = put(x);
    for (int index = 1; index <= static_cast<int>(Activations::w8a8); ++index) {
      const auto mode = static_cast<Activations>(index);
      for (const float scale : {0.F, 0.013F}) {
        if (scale != 0 && !has_tensor_scale(mode)) continue;
        const InputLayout layout{InputForm::wide, mode, x.dtype, x.rows, x.cols};
        std::byte* const out = memory(layout.bytes()).data();
        cuda::round_in_step({{input, layout, scale, out}, {}, norm}, device());
        const Dense values = get({out, x.dtype, x.rows, padded_channels(x.cols)}),
                    scales = get({out + layout.token_scales(), DType::f32, 1, x.rows}),
                    expected = rounded(normed, {mode, scale});
        int64_t wrong = 0;
        for (int64_t token = 0; token < x.rows; ++token) {
          for (int64_t k = 0; k < values.cols; ++k)
            wrong += values.at(token, k) * scales.at(0, token) != (k < x.cols ? expected.at(token, k) : 0);
        }
        EXPECT_EQ(wrong, 0) << name(mode) << " with scale " << scale << ", " << x.rows << " x " << x.cols;
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Device, RoundInStep, testing::Values(true), device_name);

/// A CTA's slice of the widest input takes two passes.
TEST_P(RoundInStep, GivesTheValuesOfTheCpu) {
  for (const DType dtype : dtypes()) {
    for (const auto& [tokens, cols] : {std::pair{1, 8}, {3, 2568}, {16, 17416}}) {
      const Dense x = random(dtype, tokens, cols, 3);
      expect_modes(x, {}, x);
    }
  }
}

/// The squares say that every token's RMS is 2, so that the norm's scale is exact.
TEST_P(RoundInStep, FinishesASplitNormFirst) {
  constexpr int kTokens = 3, kCols = 8192;
  const Dense x = random(DType::bf16, kTokens, kCols, 3), weight = norm_weight(DType::bf16, kCols);
  float* const squares = put(std::vector<float>(kTokens * kCols / kAtomRows, 4 * kAtomRows));
  for (const NormStyle style : {NormStyle::llama, NormStyle::torch, NormStyle::gemma}) {
    Dense normed = x;
    for (int token = 0; token < kTokens; ++token) {
      for (int k = 0; k < kCols; ++k)
        normed.set(token, k, normalised(style, DType::bf16, x.at(token, k), weight.at(0, k), 0.5F));
    }
    expect_modes(x, {{put(weight), 0, style}, put(x), squares}, normed);
  }
}

}  // namespace
}  // namespace nybble::test
