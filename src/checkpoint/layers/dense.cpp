#include "checkpoint/layers/dense.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/layers/views.h"
#include "quant/quantize.h"
#include "quant/transforms.h"

namespace nybble {
namespace {

bool is_e5m2_finite(uint8_t code) { return (code & 0x7C) != 0x7C; }

/// One of the layer's two block transforms.
class Blocks {
 public:
  Blocks(const Layer& layer, const BlockTransform& transform, Part matrix, Part permutation)
      : transform_(transform),
        matrix_(layer.has(matrix) ? layer[matrix].matrix() : Matrix{}),
        permutation_(layer.has(permutation) ? layer[permutation].integers() : std::vector<int64_t>()) {}

  void apply(std::span<double> values, bool transposed = false) const {
    if (transform_.size > 0)
      multiply_blocks({transform_.size, matrix_, permutation_, transform_.transposed != transposed,
                       transform_.unnormalised},
                      values);
  }

 private:
  BlockTransform transform_;
  Matrix matrix_;
  std::vector<int64_t> permutation_;
};

Blocks output_blocks(const Layer& layer) {
  return {layer, layer.output_blocks, Part::output_matrix, Part::output_permutation};
}

/// Carries a stored row, which meets the transformed input, back through each step to the input itself.
class RowFolder {
 public:
  explicit RowFolder(const Layer& layer)
      : blocks_(layer, layer.input_blocks, Part::input_matrix, Part::input_permutation) {
    for (const auto& [part, tensor] : layer.parts) {
      if (part == Part::rotation_pairs) {
        pairs_ = tensor.integers();
      } else if (part == Part::sparse_indices) {
        columns_ = tensor.integers();
      } else if (part >= Part::channel_scales && part < Part::input_matrix) {
        floats_[static_cast<int>(part)] = tensor.floats();
      }
    }
    for (const double angle : floats(Part::rotation_angles))
      cosines_.push_back(std::cos(angle)), sines_.push_back(std::sin(angle));
  }

  void fold(int64_t row, std::span<double> w) const {
    rotate_back(pairs_, cosines_, sines_, kRotationGroup, w);
    blocks_.apply(w, true);
    add_product(floats(Part::residual_up), floats(Part::residual_down), row, w);
    for (size_t k = 0; k < floats(Part::channel_scales).size(); ++k) w[k] *= floats(Part::channel_scales)[k];
    add_product(floats(Part::low_rank_up), floats(Part::low_rank_down), row, w);
    for (size_t i = 0; i < columns_.size(); ++i)
      w[columns_[i]] += floats(Part::sparse_weight)[row * columns_.size() + i];
  }

 private:
  const std::vector<float>& floats(Part part) const { return floats_[static_cast<int>(part)]; }

  static void add_product(const std::vector<float>& up, const std::vector<float>& down, int64_t row,
                          std::span<double> w) {
    const size_t rank = down.size() / w.size();
    for (size_t r = 0; r < rank; ++r) {
      const double factor = up[row * rank + r];
      for (size_t k = 0; k < w.size(); ++k) w[k] += factor * down[r * w.size() + k];
    }
  }

  Blocks blocks_;
  std::vector<float> floats_[static_cast<int>(Part::input_matrix)];
  std::vector<int64_t> pairs_, columns_;
  std::vector<double> cosines_, sines_;
};

/// Calls change(index, values) on `count` vectors of `length` floats, as doubles.
template <class Change>
void change_vectors(std::vector<float>& values, int64_t count, int64_t pitch, int64_t length, int64_t step,
                    Change change) {
#pragma omp parallel for
  for (int64_t i = 0; i < count; ++i) {
    std::vector<double> vector(length);
    for (int64_t j = 0; j < length; ++j) vector[j] = values[i * pitch + j * step];
    change(i, vector);
    for (int64_t j = 0; j < length; ++j) values[i * pitch + j * step] = static_cast<float>(vector[j]);
  }
}

std::vector<float> stored_values(const Layer& layer, const Weight& weight) {
  const auto [format, rows, cols] = weight.shape;
  std::vector<float> values(rows * cols);
  if (!layer.e5m2 && !layer.int8) {
    dequantize(weight, {values.data(), DType::f32, rows, cols});
    return values;
  }
  check_values(layer, weight);
  for (int64_t i = 0; i < rows * cols; ++i) {
    const auto scale = load<float>(weight.row_scales, i / cols);
    const float element = layer.int8 ? static_cast<float>(load<int8_t>(weight.codes, i))
                                     : decode_f16(load<uint8_t>(weight.codes, i) << 8);
    values[i] = weight.row_scales_divide ? element / scale : element * scale;
  }
  return values;
}

void copy_values(const Matrix& from, const MutableMatrix& to) {
  max_abs(from);  // Throws on NaN and Inf.
  std::vector<float> values(from.cols);
  for (int64_t row = 0; row < from.rows; ++row)
    read_floats(from, row, 0, from.cols, values.data()), write_floats(to, row, 0, from.cols, values.data());
}

template <class Test>
bool all_bytes(const void* data, size_t count, Test test) {
  uint8_t failed = 0;  // No early exit, so that the loop vectorises.
  for (size_t i = 0; i < count; ++i)
    failed |= static_cast<uint8_t>(!test(static_cast<const uint8_t*>(data)[i]));
  return failed == 0;
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a view may be of views, at most a few deep.
void read_dense(const Layer& layer, const Piece& piece, const MutableMatrix& out) {
  if (!layer.is_packed()) {
    std::vector<uint8_t> buffer;
    return copy_values(read_values(layer, piece, buffer), out);
  }
  const OwnedWeight weight = read_piece(layer, piece);
  if (!layer.has_extras() && !layer.e5m2 && !layer.int8) return dequantize(weight.view, out);

  const int64_t rows = piece.rows, cols = layer.shape.cols;
  std::vector<float> values = stored_values(layer, weight.view);
  const RowFolder folder(layer);
  change_vectors(values, rows, cols, cols, 1,
                 [&](int64_t row, auto& w) { folder.fold(piece.first + row, w); });
  if (layer.output_blocks.size > 0) {
    const Blocks blocks = output_blocks(layer);
    change_vectors(values, cols, 1, rows, cols, [&](int64_t, auto& column) { blocks.apply(column); });
  }
  copy_values({values.data(), DType::f32, rows, cols}, out);
}

std::vector<float> read_dense(const Layer& layer, const Piece& piece) {
  std::vector<float> values(piece.rows * layer.shape.cols);
  read_dense(layer, piece, {values.data(), DType::f32, piece.rows, layer.shape.cols});
  return values;
}

Tensor dense_bias(const Layer& layer) {
  Tensor bias = layer[Part::bias];
  bias.name = layer.module + ".bias";
  if (layer.output_blocks.size == 0) return bias;
  std::vector<float> values = bias.floats();
  const Blocks blocks = output_blocks(layer);
  change_vectors(values, 1, 0, layer.shape.rows, 1, [&](int64_t, auto& vector) { blocks.apply(vector); });
  return Tensor::of({bias.name, "F32", bias.shape}, values);
}

void check_values(const Layer& layer, const Weight& piece) {
  const Format format = piece.shape.format;
  const WeightSizes sizes = weight_sizes(piece.shape);
  bool valid = true;
  for (int64_t row = 0; row < piece.shape.rows; ++row) valid &= is_valid_row_scale(piece, row);
  if (layer.e5m2 || layer.int8) {
    if (!valid || (layer.e5m2 && !all_bytes(piece.codes, sizes.codes, is_e5m2_finite)))
      fail("expected finite {} under a finite scale that is not negative, found others",
           layer.why_unsupported());
    return;
  }
  if (!is_fp4(format))
    valid &= all_bytes(piece.codes, sizes.codes, [](uint8_t code) { return !is_nan_e4m3(code); });
  if (format == Format::fp8_block) {
    for (size_t i = 0; i < sizes.block_scales / 4; ++i)
      valid &= is_valid_scale(load<float>(piece.block_scales, i));
  } else {
    const uint8_t first_bad = is_mx(format) ? 0xFF : 0x7F;
    valid &=
        all_bytes(piece.block_scales, sizes.block_scales, [=](uint8_t scale) { return scale < first_bad; });
  }
  if (valid) return;
  std::vector<float> values(piece.shape.rows * piece.shape.cols);
  dequantize(piece, {values.data(), DType::f32, piece.shape.rows,
                     piece.shape.cols});  // It names the fault and its place.
}

}  // namespace nybble
