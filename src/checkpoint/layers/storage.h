// Between a layer's tensors, in any Layout, and the portable form of its weight, a piece at a time.
#pragma once

#include "checkpoint/layers/layer.h"

namespace nybble {

/// Rows of one of a layer's matrices. `first` is a multiple of 128, so a piece cuts no tile of scales.
struct Piece {
  int64_t expert, first, rows;
};

/// The rows that stay together: a tile of scales, and a block of the output transform.
int64_t piece_granule(const Layer& layer);

/// Pieces of about `elements` weights that cover the layer.
std::vector<Piece> pieces_of(const Layer& layer, int64_t elements);

/// A weight and those of its arrays that are not in a mapped file.
struct OwnedWeight {
  Weight view;
  std::vector<uint8_t> codes, block_scales;
  std::vector<float> row_scales;

  OwnedWeight() = default;
  OwnedWeight(OwnedWeight&&) = default;
  OwnedWeight& operator=(OwnedWeight&&) = default;

  /// Makes arrays for a shape, to be filled. With `codes`, it points at those and makes only the scales.
  MutableWeight allocate(const WeightShape& shape, const void* codes = nullptr);
};

/// What one matrix of codes or byte scales takes in the layer's layout. Throws if that cannot hold its shape.
size_t stored_bytes(const Layer& layer, Part part);

OwnedWeight read_piece(const Layer& layer, const Piece& piece);

/// Writes codes, block scales and row scales under the names, types and layouts of `layer`'s parts.
void write_piece(SafetensorsWriter& writer, const Layer& layer, const Piece& piece, const Weight& weight);

/// A piece of `dense`, which is the layer's dense_spec(): in the file, or if it is transposed in `buffer`.
Matrix read_dense_piece(const Tensor& dense, const Layer& layer, const Piece& piece,
                        std::vector<uint8_t>& buffer);

/// Writes a piece of the layer's dense_spec().
void write_dense_piece(SafetensorsWriter& writer, const Layer& layer, const Piece& piece,
                       const Matrix& values);

}  // namespace nybble
