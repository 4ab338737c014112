// A run of strips, columns or channels, and its division.
#pragma once

#include "cuda/device/ptx.cuh"

namespace nybble::cuda {

struct Range {
  int begin, end;

  NYBBLE_DEVICE int size() const { return end - begin; }

  /// Piece `index` of `count` nearly equal ones; the longer ones come first.
  NYBBLE_DEVICE Range piece(int index, int count) const { return piece(index, count, size() / count); }

  /// For a caller that has done the division.
  NYBBLE_DEVICE Range piece(int index, int count, int each) const {
    const int longer = size() - each * count;
    const int first = begin + index * each + min(index, longer);
    return {first, first + each + (index < longer)};
  }
};

}  // namespace nybble::cuda
