// The input as a kernel needs it: rounded if the call asks for that, and aligned if the kernel does.
#pragma once

#include "quant/product.h"

namespace nybble {

constexpr size_t kWorkspaceAlignment = 256;

/// The start of the workspace, if the input cannot be used where it is: its copy | token scales | maxima.
class StagedInput {
 public:
  StagedInput(const LinearArgs& args, Kernel kernel);

  size_t bytes() const { return bytes_; }

  /// On a GPU it only enqueues the work.
  Product prepare(const LinearArgs& args, std::byte* workspace) const;

 private:
  bool rounds_;
  int64_t stride_ = 0;
  size_t scales_ = 0, maxima_ = 0, bytes_ = 0;
};

}  // namespace nybble
