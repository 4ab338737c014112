// Whole layers, and layers that share an input: y = epilogue(Q(T(producer(x))) W^T + corrections + bias).
#pragma once

#include "nybble/producer.h"

namespace nybble {

/// output_transform(Q(transform(x)) W^T + bias + (x down^T) up^T). Dense matrices are in the input's type.
struct Projection {
  PackedWeight weight{};
  Matrix dense{};  ///< An unquantised weight, in place of the packed one.
  Matrix bias{};
  ActivationOptions activations{};
  Transform transform{};
  Matrix down{};  ///< [rank, inputs]. A row with a single 1 corrects one channel.
  Matrix up{};    ///< [outputs, rank]
  Transform output_transform{};
};

constexpr int kMostParts = 3;

struct FusedArgs {
  /// Their outputs lie side by side in y. Those with the same Transform and mode share a copy of the input.
  std::span<const Projection> parts;
  Matrix x;
  MutableMatrix y;
  Device device{};
  Producer producer{};
  bool swiglu = false;  ///< Of two parts, y is the `silu_product`.
  Matrix residual{};    ///< If given, it is added to the rounded result. It may be y itself.
  bool batch_invariant = false;
  /// If the rows are drafts of so many tokens, the decode kernels sum as they would for one token of each.
  int draft_tokens = 1;
};

size_t workspace_bytes(const FusedArgs& args);

/// Rounds wherever separate calls would. On a GPU it only enqueues work, and can be captured in a graph.
void fused_linear(const FusedArgs& args, std::span<std::byte> workspace = {});

}  // namespace nybble
