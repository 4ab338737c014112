// The orthogonal transforms of a layer's input, on one vector in FP64.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "nybble/types.h"

namespace nybble {

/// An element of Sylvester's Hadamard matrix.
inline float sylvester(uint64_t row, uint64_t col) { return std::popcount(row & col) % 2 == 0 ? 1 : -1; }

/// H for a block transform: `matrix`, or Sylvester's if that has no data.
struct BlockMatrix {
  int64_t size;
  Matrix matrix;
  std::span<const int64_t> permutation;  // H[p][:, p], unless it is empty.
  bool transposed, unnormalised;
};

/// Each run v of h.size values becomes v H / sqrt(h.size), or if unnormalised v H.
void multiply_blocks(const BlockMatrix& h, std::span<double> values);

/// Undoes layers of pairwise rotations. `pairs` is [layers, K], in groups of `group` with indices from 0;
/// `cosines` and `sines` are [layers, K / 2].
void rotate_back(std::span<const int64_t> pairs, std::span<const double> cosines,
                 std::span<const double> sines, int group, std::span<double> values);

}  // namespace nybble
