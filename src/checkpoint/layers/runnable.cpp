#include "checkpoint/layers/runnable.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/transform.h"
#include "quant/transforms.h"
#include "support/fail.h"

namespace nybble {
namespace {

std::vector<float> floats_of(const Layer& layer, Part part) {
  return layer.has(part) ? layer[part].floats() : std::vector<float>();
}

std::vector<int64_t> integers_of(const Layer& layer, Part part) {
  return layer.has(part) ? layer[part].integers() : std::vector<int64_t>();
}

bool needs_matrix(const Layer& layer, const BlockTransform& blocks, Part matrix, Part permutation) {
  return layer.has(matrix) || layer.has(permutation) || blocks.unnormalised;
}

OwnedTransform block_transform(const Layer& layer, int64_t cols, const BlockTransform& blocks, Part matrix,
                               Part permutation) {
  const int64_t size = blocks.size;
  OwnedTransform transform{cols, size};
  if (!needs_matrix(layer, blocks, matrix, permutation)) return transform;
  const std::vector<float> stored = floats_of(layer, matrix);
  const std::vector<int64_t> order = integers_of(layer, permutation);
  const double norm = blocks.unnormalised ? 1 : 1 / std::sqrt(static_cast<double>(size));
  for (int64_t at = 0; at < size * size; ++at) {
    int64_t i = order.empty() ? at / size : order[at / size],
            j = order.empty() ? at % size : order[at % size];
    if (blocks.transposed) std::swap(i, j);

    transform.matrix.push_back(
        static_cast<float>((stored.empty() ? sylvester(i, j) : stored[i * size + j]) * norm));
  }
  return transform;
}

}  // namespace

OwnedTransform input_transform(const Layer& layer) {
  OwnedTransform transform = block_transform(layer, layer.shape.cols, layer.input_blocks, Part::input_matrix,
                                             Part::input_permutation);
  transform.channel_scales = floats_of(layer, Part::channel_scales);
  transform.angles = floats_of(layer, Part::rotation_angles);
  for (const int64_t channel : integers_of(layer, Part::rotation_pairs))
    transform.pairs.push_back(static_cast<int16_t>(channel));
  return transform;
}

OwnedTransform output_transform(const Layer& layer) {
  return block_transform(layer, layer.shape.rows, layer.output_blocks, Part::output_matrix,
                         Part::output_permutation);
}

Correction correction_of(const Layer& layer) {
  const auto [format, rows, cols] = layer.shape;
  std::vector<float> down = floats_of(layer, Part::residual_down);
  const std::vector<float> scales = floats_of(layer, Part::channel_scales);
  for (size_t i = 0; i < down.size() && !scales.empty(); ++i) down[i] *= scales[i % cols];
  std::ranges::copy(floats_of(layer, Part::low_rank_down), std::back_inserter(down));
  for (const int64_t channel : integers_of(layer, Part::sparse_indices)) {
    down.resize(down.size() + cols);
    down[down.size() - cols + channel] = 1;
  }
  const int64_t rank = round_up(std::ssize(down) / cols, 8);
  down.resize(rank * cols);
  std::vector<float> up(rows * rank);
  int64_t first = 0;
  for (const Part part : {Part::residual_up, Part::low_rank_up, Part::sparse_weight}) {
    const std::vector<float> values = floats_of(layer, part);
    const int64_t width = std::ssize(values) / rows;
    for (int64_t i = 0; i < std::ssize(values); ++i) up[i / width * rank + first + i % width] = values[i];
    first += width;
  }
  for (const std::vector<float>* matrix : {&down, &up}) {
    const auto bad = std::ranges::find_if_not(*matrix, [](float value) { return std::isfinite(value); });
    if (bad != matrix->end()) fail("expected finite corrections, found {}", *bad);
  }
  return {rank, std::move(down), std::move(up)};
}

size_t running_bytes(const Layer& layer, std::set<std::string>& counted) {
  const auto length = [&](Part part) { return layer.has(part) ? layer[part].shape[0] : 0; };
  const auto bytes_of = [&](int64_t cols, const BlockTransform& blocks, Part matrix, Part permutation,
                            int64_t rotations, bool is_own) {
    const std::string key =
        formatted("{} {} {}", cols, blocks.size, layer.has(matrix) ? layer[matrix].name : "");
    if (!is_own && (blocks.size == 0 || !counted.insert(key).second)) return int64_t{0};
    return TransformLayout({nullptr, cols, blocks.size, needs_matrix(layer, blocks, matrix, permutation),
                            static_cast<int>(rotations)})
        .bytes();
  };
  const auto [format, rows, cols] = layer.shape;
  const int64_t rotations = length(Part::rotation_pairs);
  const int64_t rank =
      length(Part::residual_down) + length(Part::low_rank_down) + length(Part::sparse_indices);
  return bytes_of(cols, layer.input_blocks, Part::input_matrix, Part::input_permutation, rotations,
                  rotations > 0 || layer.has(Part::channel_scales)) +
         bytes_of(rows, layer.output_blocks, Part::output_matrix, Part::output_permutation, 0, false) +
         2 * round_up(rank, 8) * (rows + cols);
}

}  // namespace nybble
