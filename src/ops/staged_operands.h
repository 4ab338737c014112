// The operands as a kernel needs them: quantised if the call asks for that, and aligned if the kernel does.
#pragma once

#include "backend/arena.h"
#include "backend/kernel.h"
#include "formats/input.h"

namespace nybble {

/// The start of the workspace, for what cannot be used where it is: the input | the weight.
class StagedOperands {
 public:
  /// `in_form` says that `args.quantized` is in the kernel's own form, and not the device's shared one.
  StagedOperands(const LinearArgs& args, const KernelTraits& kernel, bool in_form = false);

  size_t bytes() const { return input_bytes_ + weight_bytes_; }

  /// On a GPU it only enqueues the work.
  Product prepare(const LinearArgs& args, std::byte* workspace) const;

 private:
  const std::byte* quantized_input(const LinearArgs& args, std::byte* workspace) const;

  InputLayout layout_;
  bool kernel_rounds_;
  size_t input_bytes_ = 0, weight_bytes_ = 0;
};

}  // namespace nybble
