// The plain weight that a layer stands for.
#pragma once

#include "checkpoint/layers/fidelity.h"
#include "checkpoint/layers/storage.h"
#include "support/fail.h"

namespace nybble {

/// Writes a piece of the weight, with the layer's transforms and corrections folded in. Throws on NaN codes,
/// on bad scales and on values that `out` cannot hold.
void read_dense(const Layer& layer, const Piece& piece, const MutableMatrix& out);
std::vector<float> read_dense(const Layer& layer, const Piece& piece);

/// The bias that goes with that weight, which differs from the stored one under an output transform.
Tensor dense_bias(const Layer& layer);

/// Throws as read_dense() would for the codes and scales, at the speed of a copy.
void check_values(const Layer& layer, const Weight& piece);

/// Runs work(piece), and puts the layer and the place in front of any error.
template <class Work>
void naming_piece(const std::string& name, const Layer& layer, const Piece& piece, Work&& work) {
  std::string place = layer.experts > 0 ? name + ", expert " + std::to_string(piece.expert) : name;
  if (piece.first > 0) place += ", counting from row " + std::to_string(piece.first);
  naming(place, std::forward<Work>(work));
}

}  // namespace nybble
