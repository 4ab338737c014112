// A layer's transforms and corrections as a Projection takes them.
#pragma once

#include <set>

#include "checkpoint/layers/layer.h"
#include "nybble/producer.h"

namespace nybble {

struct OwnedTransform {
  int64_t cols = 0, block = 0;
  std::vector<float> channel_scales, matrix, angles;
  std::vector<int16_t> pairs;

  bool is_empty() const { return block == 0 && channel_scales.empty() && pairs.empty(); }
  TransformSpec spec() const { return {cols, channel_scales, block, matrix, pairs, angles}; }
};

/// A block transform is written out as a matrix, unless it is Sylvester's as it stands.
OwnedTransform input_transform(const Layer& layer);
OwnedTransform output_transform(const Layer& layer);

/// All of a layer's corrections as one pair of matrices, which see the input as it is given. Zeros pad the
/// rank to a multiple of 8.
struct Correction {
  int64_t rank = 0;
  std::vector<float> down, up;
};

Correction correction_of(const Layer& layer);

/// The memory of all that, with 16-bit corrections. A block transform that is in `counted` takes none.
size_t running_bytes(const Layer& layer, std::set<std::string>& counted);

}  // namespace nybble
