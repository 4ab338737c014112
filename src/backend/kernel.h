// What the operations need to know of a kernel. Each back end extends this to the rows of its own table.
#pragma once

#include "backend/product.h"
#include "formats/input.h"
#include "nybble/producer.h"

namespace nybble {

struct KernelTraits {
  Kernel id;
  InputForm form = InputForm::wide;           // In which it takes a quantised input.
  bool (*can_read)(const Matrix&) = nullptr;  // Null if any plain input will do. Others are copied first.
  bool rounds_weight = false;                 // For w8a8. The other kernels get a rounded copy.

  // Whether it would quantise this input itself. Null if it never does.
  bool (*rounds_x)(const LinearArgs&) = nullptr;

  // Whether it can leave room on its processors for this transform of its input. Null if it never can.
  bool (*can_leave_room)(const LinearArgs&, const Transform&) = nullptr;

  // Up to so many tokens, one launch can take several parts; and apply an Epilogue or a Fusion.
  int64_t joined_tokens = 0, epilogue_tokens = 0;

  bool would_round(const LinearArgs& args) const {
    return quantizes(args) && args.quantized.mode == Activations::automatic && rounds_x != nullptr &&
           rounds_x(args);
  }

  /// The weight that the kernel reads.
  WeightShape weight_for(const LinearArgs& args) const {
    const WeightShape& shape = args.weight.shape;
    return nybble::rounds_weight(args) && !rounds_weight ? WeightShape{Format::fp8, shape.rows, shape.cols}
                                                         : shape;
  }
};

}  // namespace nybble
