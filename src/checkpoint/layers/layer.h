// A quantised layer, whatever the dialect: which tensor plays which part, and how its bytes are ordered.
//
//   s = x * channel_scales
//   y = output_blocks( Q(rotations(input_blocks(s))) W^T + s residual^T + corrections + bias )
//   corrections = x low_rank^T + x[indices] sparse^T
#pragma once

#include <cmath>
#include "checkpoint/files/safetensors.h"
#include "checkpoint/models/families.h"
#include "formats/format.h"
#include "nybble/linear.h"

namespace nybble {

/// For a weight of [N, K]. The first three have a further, leading dimension in a stack of experts.
enum class Part : uint8_t {
  codes,
  block_scales,       // Bytes, or for `fp8_block` any float type.
  row_scales,         // One value, one an expert or one a row.
  bias,               // [N]
  input_scale,        // The tensor scale of quantised activations: one value, or one an expert.
  channel_scales,     // [K]
  rotation_pairs,     // [layers, K]: in each group of 128, a permutation that lists its 64 pairs.
  rotation_angles,    // [layers, K / 2]
  residual_down,      // [rank, K]
  residual_up,        // [N, rank]
  low_rank_down,      // [rank, K]
  low_rank_up,        // [N, rank]
  sparse_indices,     // [count]
  sparse_weight,      // [N, count]
  input_matrix,       // [size, size]; layers may share these four.
  input_permutation,  // [size]
  output_matrix,
  output_permutation,
};

/// As our own dialect spells it.
std::string_view name(Part part);

constexpr int kRotationGroup = 128;

/// The order in a file of a matrix of bytes, [R, C].
enum class Layout : uint8_t {
  linear,
  high_nibble_first,
  transposed,   // [C, R]
  k_major,      // [C / 4, R] words of four bytes.
  swizzled,     // Tiles of 128 x 4, as cuBLAS wants them on Blackwell.
  per_32,       // [R, C / 2]: one NVFP4 scale for two blocks.
  per_32_rows,  // [R / 32, C]: MXFP8 in tiles of 32 x 32.
};

/// Each run v of `size` channels becomes v H / sqrt(size). H is the layer's matrix, or else Sylvester's, with
/// rows and columns taken in the order of the layer's permutation.
struct BlockTransform {
  int64_t size = 0;
  bool transposed = false;
  bool unnormalised = false;  // Just v H.

  bool operator==(const BlockTransform&) const = default;
};

struct Layer;

/// `rows` rows of one matrix of a layer, and which rows of a view they are. See views.h.
struct Run {
  std::shared_ptr<const Layer> from;
  int64_t expert = 0, rows = 0, first = 0, step = 1, to_first = 0, to_step = 1;
};

using Runs = std::vector<std::vector<Run>>;  // For each matrix of the view.

struct Layer {
  std::string module;
  WeightShape shape;
  int64_t experts = 0;  // Zero if it is no stack.
  bool e5m2 = false;    // In place of E4M3 codes. No kernel takes them.
  bool row_scales_divide = false, input_scale_divides = false;
  Activations activations = Activations::automatic;  // In the checkpoint's own runtime.
  int64_t exact_tokens = 0;
  BlockTransform input_blocks, output_blocks;
  DenseForm dense_form = DenseForm::weight;
  Layout code_layout = Layout::linear, scale_layout = Layout::linear;
  std::map<Part, Tensor> parts;
  bool int8 = false;              // In place of E4M3 codes, like `e5m2`.
  DType scale_type = DType::f32;  // The type to store FP8's float scales in. It holds them exactly.

  // A layer has codes of its own, or one of these two.
  std::optional<Tensor> unquantized;
  Runs runs;

  bool is_packed() const { return has(Part::codes); }

  bool has(Part part) const { return parts.contains(part); }
  const Tensor& operator[](Part part) const { return parts.at(part); }
  int64_t matrices() const { return std::max<int64_t>(experts, 1); }
  int64_t elements() const { return matrices() * shape.rows * shape.cols; }

  /// Without the bias.
  size_t bytes() const;

  /// Whether the codes and their scales are less than the whole map from input to output.
  bool has_extras() const;
  Layer without_extras() const;

  /// Why no kernel runs it, such as "E5M2 codes". Empty if one does.
  std::string why_unsupported() const;

  /// For messages: the plain tensor that its values come from, or else its module.
  std::string source_name() const;

  /// The plain tensor that it stands for.
  TensorSpec dense_spec(DType dtype) const;

  /// The input scale as a multiplier. Zero if there is none or it is of no use. By default, the largest of
  /// all experts'.
  float usable_input_scale(std::optional<int64_t> expert = {}) const;
};

/// To a checkpoint, `w8a8` is only one way to run FP8 activations, and `int8` one to run those of 16 bits.
inline Activations as_stored(Activations mode) {
  return mode == Activations::w8a8   ? Activations::fp8
         : mode == Activations::int8 ? Activations::automatic
                                     : mode;
}

/// A stored input scale as a multiplier. Zero if it is of no use, as for an expert that calibration never
/// reached.
inline float usable_scale(float stored, bool divides) {
  const float scale = divides ? 1 / stored : stored;
  return std::isnormal(scale) && scale > 0 ? scale : 0;
}

/// For a layer that has a scale for each row. Those that say nothing, or all say the same, shrink as dialects
/// expect.
void shrink_row_scales(Layer& layer);

/// Throws unless the parts fit the shape and each other. After it, no reader can leave a tensor.
void check_layer(const Layer& layer);
void check_extras(const Layer& layer);  ///< The part of that which needs no weight.

}  // namespace nybble
