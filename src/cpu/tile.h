// Eight rows of an unquantised matrix in F32, for products with many vectors.
#pragma once

#include "formats/elements.h"

namespace nybble::cpu {

/// Of a multiple of eight values, with the same bits on every instruction set.
inline float dot(const float* a, const float* b, int64_t count) {
  float lanes[8] = {};
  for (int64_t k = 0; k < count; k += 8) {
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < 8; ++i) lanes[i] += a[k + i] * b[k + i];
  }
  return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

class Tile {
 public:
  static constexpr int kRows = 8, kMostCols = 512;

  /// Up to kRows rows, with zeros after them and up to a multiple of eight columns.
  NYBBLE_HD Tile(const Matrix& matrix, int64_t row, int64_t end_row, int64_t col, int64_t cols)
      : cols_(static_cast<int>(round_up(cols, kLanes))) {
    for (int r = 0; r < kRows; ++r) {
      const int64_t given = row + r < end_row ? cols : 0;
      read_floats(matrix, row + r, col, given, values_[r]);
      for (int64_t k = given; k < cols_; ++k) values_[r][k] = 0;
    }
  }

  /// Adds each row's product with `x`, which is padded like the rows, to its sum.
  NYBBLE_HD void add_dots(const float* x, float* sums) const {
    Floats totals[kRows] = {}, inputs, weights;
    for (int k = 0; k < cols_; k += kLanes) {
      memcpy(&inputs, x + k, sizeof inputs);
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r)
        memcpy(&weights, &values_[r][k], sizeof weights), totals[r] += weights * inputs;
    }
    // Each round joins two vectors and halves the lanes that a row has, until each has one.
    NYBBLE_UNROLL
    for (int left = kRows / 2; left > 1; left /= 2) {
      NYBBLE_UNROLL
      for (int64_t r = 0; r < left; ++r) {
        const Floats &a = totals[2 * r], &b = totals[2 * r + 1];
        totals[r] = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
                    __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
      }
    }
    memcpy(&inputs, sums, sizeof inputs);
    inputs += __builtin_shufflevector(totals[0], totals[1], 0, 1, 2, 3, 8, 9, 10, 11) +
              __builtin_shufflevector(totals[0], totals[1], 4, 5, 6, 7, 12, 13, 14, 15);
    memcpy(sums, &inputs, sizeof inputs);
  }

  /// Adds the rows, each times its share, to `out`.
  NYBBLE_HD void add_rows(const float* shares, float* out) const {
    Floats total, row;
    for (int k = 0; k < cols_; k += kLanes) {
      memcpy(&total, out + k, sizeof total);
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r) memcpy(&row, &values_[r][k], sizeof row), total += row * shares[r];
      memcpy(out + k, &total, sizeof total);
    }
  }

 private:
  static constexpr int kLanes = 8;
  // No function takes or returns one, since their ABI depends on the instruction set.
  using Floats = float __attribute__((vector_size(32)));

  int cols_;
  alignas(
      32) float values_[kRows][kMostCols + kLanes];  // The padding spreads the rows over the cache's sets.
};

}  // namespace nybble::cpu
