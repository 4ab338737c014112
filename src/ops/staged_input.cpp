#include "ops/staged_input.h"

#include "ops/buffer.h"
#include "ops/passes.h"
#include "quant/activations.h"

namespace nybble {

StagedInput::StagedInput(const LinearArgs& args, Kernel kernel)
    : rounds_(args.activations.mode != Activations::automatic &&
              args.x.rows > args.activations.exact_tokens) {
  if (!rounds_ && (kernel != Kernel::prefill_sm90 || cuda::suits_copy_engine(args.x))) return;
  stride_ = round_up(args.x.cols, 8);
  scales_ = round_up(args.x.rows * stride_ * size_of(args.x.dtype), kWorkspaceAlignment);
  maxima_ = scales_ + round_up(args.x.rows * sizeof(float), kWorkspaceAlignment);
  bytes_ = maxima_ + round_up(args.x.rows * sizeof(uint64_t), kWorkspaceAlignment);
}

Product StagedInput::prepare(const LinearArgs& args, std::byte* workspace) const {
  Product product{args};
  if (bytes_ == 0) return product;
  const Matrix& x = args.x;
  const MutableMatrix copy{workspace, x.dtype, x.rows, x.cols, stride_};
  product.x = copy;
  if (!rounds_) {
    if constexpr (cuda::kBuilt) cuda::copy_rows(copy, x, args.device);
    return product;
  }
  const auto [mode, scale, exact_tokens] = args.activations;
  const int64_t pieces = ceil_div(x.cols, kActivationPiece);
  auto* maxima = reinterpret_cast<uint64_t*>(workspace + maxima_);
  if (mode == Activations::fp8 || (has_tensor_scale(mode) && scale == 0)) {
    fill_bytes(maxima, 0, bytes_ - maxima_, args.device);
    run_pass(MeasureActivationsPass{x, mode == Activations::fp8, maxima}, x.rows, pieces, args.device);
  }
  auto* scales = reinterpret_cast<float*>(workspace + scales_);
  run_pass(RoundActivationsPass{x, copy, mode, scale, maxima, scales}, x.rows, pieces, args.device);
  product.token_scales = scales;
  return product;
}

}  // namespace nybble
