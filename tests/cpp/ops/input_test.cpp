// The forms of a quantised input. The rules of each mode are compared with its runtime in
// test_activations.py.
#include "../support/products.h"
#include "ops/passes.h"
#include "quant/activations.h"

namespace nybble::test {
namespace {

class Input : public OnEitherDevice {
 protected:
  /// Quantises into `form`, widens that if need be, and applies the token scales.
  static std::vector<float> values_by(InputForm form, const Dense& x, const ActivationOptions& options,
                                      const Device& device) {
    const InputLayout layout{form, options.mode, x.dtype, x.rows, x.cols},
        wide{InputForm::wide, options.mode, x.dtype, x.rows, x.cols};
    const Buffer memory = upload(x.bytes, device);
    Buffer narrow(layout.bytes(), device), widened(wide.bytes(), device);
    narrow.fill(0xFF), widened.fill(0xFF);
    quantize_into(x.view_of(memory.data()), layout, options.scale,
                  (form == InputForm::wide ? widened : narrow).data(), device);
    const int64_t cols = padded_channels(x.cols);
    const WidenInputPass pass{layout, wide, narrow.data(), widened.data()};
    if (form != InputForm::wide) run_pass(pass, x.rows, pass.pieces(), device);
    const Bytes bytes = download(widened);
    std::vector<float> values(x.rows * cols);
    read_floats({bytes.data(), x.dtype, 1, x.rows * cols}, 0, 0, x.rows * cols, values.data());
    for (int64_t i = 0; i < x.rows * cols; ++i)
      values[i] *= load<float>(bytes.data() + wide.token_scales(), i / cols);
    return values;
  }

  static std::vector<InputForm> forms_of(Activations mode) {
    std::vector forms{InputForm::wide};
    if (is_fp8(mode)) forms.push_back(InputForm::e4m3);
    if (has_native_form(mode)) forms.push_back(InputForm::native);
    return forms;
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Input, testing::Bool(), device_name);

/// The longest token takes a CTA three passes. Only where one scale replaces those of the blocks may the
/// smallest values move.
TEST_P(Input, EveryFormHoldsWhatTheCpuRoundsTo) {
  Rng rng(1);
  for (int index = 1; index <= static_cast<int>(Activations::w8a8); ++index) {
    for (const auto& [dtype, tokens, cols, gap] :
         {std::tuple{DType::bf16, 17, 416, 0}, {DType::f16, 3, 333, 2}, {DType::bf16, 3, 33000, 0}}) {
      ActivationOptions options{static_cast<Activations>(index)};
      if (has_tensor_scale(options.mode) && dtype == DType::f16) options.scale = 0.0013F;
      const Dense x = Dense(dtype, tokens, cols, gap).randomize(rng, 3);
      const std::vector<float> expected = values_by(InputForm::wide, x, options, Device::cpu());
      for (const InputForm form : forms_of(options.mode)) {
        const bool shifts = form == InputForm::e4m3 && (options.mode == Activations::mxfp8 ||
                                                        options.mode == Activations::fp8_block_e8m0);
        const std::vector<float> found = values_by(form, x, options, device());
        for (size_t i = 0; i < found.size(); ++i) {
          ASSERT_NEAR(found[i], expected[i], shifts && std::abs(expected[i]) <= 0x1p-10 ? 0x1p-13 : 0)
              << name(options.mode) << ", form " << static_cast<int>(form) << ", " << i;
        }
      }
    }
  }
}

TEST_P(Input, NanAndInfSpoilTheirOwnTokenInEveryForm) {
  Rng rng(2);
  for (int index = 1; index <= static_cast<int>(Activations::w8a8); ++index) {
    const ActivationOptions options{static_cast<Activations>(index)};
    Dense x = Dense(DType::bf16, 3, 128).randomize(rng);
    for (const InputForm form : forms_of(options.mode)) {
      x.set(1, 7, 0), x.set(2, 99, 0);
      const std::vector<float> clean = values_by(form, x, options, device());
      x.set(1, 7, NAN), x.set(2, 99, -INFINITY);
      const std::vector<float> found = values_by(form, x, options, device());
      EXPECT_TRUE(std::equal(clean.begin(), clean.begin() + 128, found.begin()));
      EXPECT_FALSE(std::isfinite(found[128 + 7]) || std::isfinite(found[256 + 99])) << name(options.mode);
    }
  }
}

}  // namespace
}  // namespace nybble::test
