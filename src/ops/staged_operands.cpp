#include "ops/staged_operands.h"

#include "ops/input.h"
#include "ops/passes.h"
#include "quant/activations.h"
#include "quant/repack.h"

namespace nybble {

StagedOperands::StagedOperands(const LinearArgs& args, const KernelTraits& kernel, bool in_form)
    : layout_{kernel.form, args.activations.mode, args.x.dtype, args.x.rows, args.x.cols},
      kernel_rounds_(kernel.would_round(args)) {
  const bool usable =
      quantizes(args)
          ? args.quantized.mode != Activations::automatic &&
                (in_form || backend_of(args.device).shared_form(layout_.mode, args.device) == layout_.form)
          : kernel.can_read == nullptr || kernel.can_read(args.x);
  if (!usable && !kernel_rounds_) input_bytes_ = layout_.bytes();
  if (const WeightShape shape = kernel.weight_for(args); shape.format != args.weight.shape.format) {
    weight_bytes_ = round_up(PackedLayout(shape).bytes(), kWorkspaceAlignment);
  }
}

const std::byte* StagedOperands::quantized_input(const LinearArgs& args, std::byte* workspace) const {
  const auto* given = static_cast<const std::byte*>(args.quantized.data);
  if (input_bytes_ == 0) return given;
  if (args.quantized.mode == Activations::automatic) {
    quantize_into(args.x, layout_, args.activations.scale, workspace, args.device);
  } else {
    InputLayout narrow = layout_;
    narrow.form = backend_of(args.device).shared_form(layout_.mode, args.device);
    const WidenInputPass pass{narrow, layout_, given, workspace};
    run_pass(pass, layout_.tokens, pass.pieces(), args.device);
  }
  return workspace;
}

Product StagedOperands::prepare(const LinearArgs& args, std::byte* workspace) const {
  Product product{args};
  // The weight comes first: Hopper's kernels read theirs while the previous launch is still running.
  if (weight_bytes_ > 0) {
    const PackedLayout layout(args.weight.shape);
    auto* folded = reinterpret_cast<char*>(workspace + input_bytes_);
    run_pass(FoldWeightPass{args.weight, folded}, layout.rows(), layout.columns, args.device);
    product.weight.data = folded, product.weight.shape.format = Format::fp8;
  }
  const int64_t stride = padded_channels(layout_.cols);
  if (kernel_rounds_) {
    product.rounds_x = true;
  } else if (quantizes(args)) {
    const std::byte* input = quantized_input(args, workspace);
    product.x.data = input, product.x.stride = stride;
    product.token_scales = reinterpret_cast<const float*>(input + layout_.token_scales());
    if (layout_.block_scale_bytes() > 0) product.block_scales = input + layout_.block_scales();
  } else if (input_bytes_ > 0) {
    const MutableMatrix copy{workspace, layout_.dtype, layout_.tokens, layout_.cols, stride};
    const Backend& backend = backend_of(args.device);
    if (layout_.cols % 8 != 0) backend.fill(workspace, 0, input_bytes_, args.device);
    backend.copy_rows(copy, args.x, args.device);
    product.x = copy;
  }
  return product;
}

}  // namespace nybble
