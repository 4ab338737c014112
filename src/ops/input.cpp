#include "ops/input.h"

#include <algorithm>

#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/validate.h"
#include "quant/activations.h"
#include "quant/pass.h"

namespace nybble {
namespace {

using Piece = InputRun[kInputPiece / kInputRun];

/// Zeros past the end of the token. Returns the maximum.
float read_piece(const Matrix& x, int64_t token, int64_t col, Piece& piece) {
  float values[kInputPiece] = {};
  read_floats(x, token, col, std::min<int64_t>(kInputPiece, x.cols - col), values);
  memcpy(piece, values, sizeof values);
  return finite_max(values, kInputPiece);
}

float token_max(const Matrix& x, int64_t token) {
  Piece piece;
  float top = 0;
  for (int64_t col = 0; col < x.cols; col += kInputPiece)
    top = std::max(top, read_piece(x, token, col, piece));
  return top;
}

void quantize_on_cpu(const InputQuantizer& q) {
  const bool large = q.x.rows * q.x.cols > 1 << 15;
  if (q.measures_input()) {
#pragma omp parallel for if (large)
    for (int64_t token = 0; token < q.x.rows; ++token)
      raise_to(q.input_max(), bits_of(token_max(q.x, token)));
  }
#pragma omp parallel for if (large)
  for (int64_t token = 0; token < q.x.rows; ++token) {
    const float outer = q.token_scale(q.measures_tokens() ? token_max(q.x, token) : 0);
    for (int64_t col = 0; col < q.x.cols;) {
      Piece piece;
      const float top = read_piece(q.x, token, col, piece);
      for (InputRun& run : piece) q.write_any(token, col, run, outer, top), col += kInputRun;
    }
  }
}

InputLayout shared_layout(const Matrix& x, Activations mode, const Device& device) {
  check_input(x, device);
  if (name(mode) == name(Activations::automatic))
    fail("expected a mode that quantises the input, found auto");
  return {shared_form(mode, device), mode, x.dtype, x.rows, x.cols};
}

}  // namespace

void check_activation_options(const ActivationOptions& options, const Device& device) {
  const std::string_view mode = name(options.mode);
  if (options.mode == Activations::int8 && device.is_cuda())
    fail("activations int8 expect the CPU, found a GPU");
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

InputForm shared_form(Activations mode, const Device& device) {
  require_usable(device);
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return narrowest_form(mode, cuda::gpu(device.cuda_index));
  }
  return InputForm::wide;
}

void clear_for(const InputQuantizer& quantizer, const Device& device) {
  const InputLayout& layout = quantizer.layout;
  if (quantizer.measures_input()) fill_bytes(quantizer.input_max(), 0, sizeof(uint64_t), device);
  if (layout.form == InputForm::native && layout.tokens % kNativeScaleRows != 0) {
    fill_bytes(quantizer.out + layout.block_scales(), 0, layout.block_scale_bytes(), device);
  }
}

void run_quantizer(const InputQuantizer& quantizer, const Device& device) {
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return cuda::quantize_input(quantizer, device);
  }
  quantize_on_cpu(quantizer);
}

void quantize_into(const Matrix& x, const InputLayout& layout, float stored_scale, std::byte* out,
                   const Device& device) {
  const InputQuantizer quantizer{x, layout, stored_scale, out};
  clear_for(quantizer, device);
  run_quantizer(quantizer, device);
}

size_t quantized_input_bytes(const Matrix& x, Activations mode, const Device& device) {
  return shared_layout(x, mode, device).bytes();
}

QuantizedInput quantize_input(const Matrix& x, const ActivationOptions& options, void* buffer,
                              const Device& device) {
  const InputLayout layout = shared_layout(x, options.mode, device);
  check_activation_options(options, device);
  check_pointer("the quantised input", buffer, device.is_cuda() ? 256 : 16);
  if (x.rows > 0) {
    check_pointer("the input", x.data, size_of(x.dtype));
    quantize_into(x, layout, options.scale, static_cast<std::byte*>(buffer), device);
  }
  return {options.mode, options.scale, x.dtype, x.rows, x.cols, buffer};
}

}  // namespace nybble
