#include "ops/input.h"

#include "ops/validate.h"
#include "quant/activations.h"

namespace nybble {
namespace {

InputLayout shared_layout(const Matrix& x, Activations mode, const Device& device) {
  check_input(x, device);
  check_activation_options({mode}, device);
  if (mode == Activations::automatic) fail("expected a mode that quantises the input, found auto");
  return {backend_of(device).shared_form(mode, device), mode, x.dtype, x.rows, x.cols};
}

}  // namespace

void check_activation_options(const ActivationOptions& options, const Device& device) {
  const std::string_view mode = name(options.mode);
  backend_of(device).check_mode(options.mode);
  if (options.scale == 0) return;
  if (options.scale < 0 || !std::isnormal(options.scale) || !has_tensor_scale(options.mode)) {
    fail(
        "expected an activation scale that is positive and normal, for nvfp4 or fp8_tensor only; found {} "
        "for {}",
        options.scale, mode);
  }
}

void check_batch_invariant(const ActivationOptions& options) {
  const bool measures_batch = has_tensor_scale(options.mode) && options.scale == 0;
  if (measures_batch || (options.mode != Activations::automatic && options.exact_tokens > 0)) {
    fail("expected activations that can be batch-invariant, found {} with {}", name(options.mode),
         measures_batch ? "a scale over the whole input" : "a small-M threshold");
  }
}

void quantize_into(const Matrix& x, const InputLayout& layout, float stored_scale, std::byte* out,
                   const Device& device) {
  backend_of(device).quantize_input({x, layout, stored_scale, out}, device);
}

size_t quantized_input_bytes(const Matrix& x, Activations mode, const Device& device) {
  return shared_layout(x, mode, device).bytes();
}

QuantizedInput quantize_input(const Matrix& x, const ActivationOptions& options, void* buffer,
                              const Device& device) {
  const InputLayout layout = shared_layout(x, options.mode, device);
  check_activation_options(options, device);
  check_pointer("the quantised input", buffer, backend_of(device).input_alignment());
  if (x.rows > 0) {
    check_pointer("the input", x.data, size_of(x.dtype));
    quantize_into(x, layout, options.scale, static_cast<std::byte*>(buffer), device);
  }
  return {options.mode, options.scale, x.dtype, x.rows, x.cols, buffer};
}

}  // namespace nybble
