// Products with unquantised matrices: heads, corrections, and the layers that a checkpoint leaves as they
// are.
#include <vector>

#include "cpu/operations.h"
#include "cpu/tile.h"
#include "cpu/wide.h"
#include "formats/slices.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kDenseTokens = 32;  // At a time. They stay in L2.

/// Hardware prefetchers stop at each 4 KB page.
void prefetch_tile(const Matrix& weight, int64_t first_row, int64_t col, int64_t cols) {
  for (int64_t row = first_row; row < std::min(first_row + Tile::kRows, weight.rows); ++row) {
    for (int64_t k = 0; k < cols; k += 64 / size_of(weight.dtype))
      __builtin_prefetch(element_address(weight, row, col + k));
  }
}

}  // namespace

void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y) {
  const int64_t cols = x.cols, pitch = round_up(cols, 8);
  std::vector<float> inputs(std::min(kDenseTokens, x.rows) * pitch);
  for (int64_t first = 0; first < x.rows; first += kDenseTokens) {
    const int64_t tokens = std::min(kDenseTokens, x.rows - first);
    for (int64_t i = 0; i < tokens; ++i) read_floats(x, first + i, 0, cols, &inputs[i * pitch]);
    for_each_wide(ceil_div(weight.rows, Tile::kRows), tokens * weight.rows * cols, [&](int64_t index) {
      const int64_t row = index * Tile::kRows, rows = std::min<int64_t>(Tile::kRows, weight.rows - row);
      float sums[kDenseTokens][Tile::kRows];
      memset(sums, 0, tokens * sizeof sums[0]);
      for (int64_t col = 0; col < cols; col += Tile::kMostCols) {
        const int64_t width = std::min<int64_t>(Tile::kMostCols, cols - col);
        prefetch_tile(weight, row + Tile::kRows, col, width);
        const Tile tile(weight, row, weight.rows, col, width);
        for (int64_t i = 0; i < tokens; ++i) tile.add_dots(&inputs[i * pitch + col], sums[i]);
      }
      for (int64_t i = 0; i < tokens; ++i) {
        float values[Tile::kRows] = {};
        if (addend.data != nullptr) read_floats(addend, addend.rows > 1 ? first + i : 0, row, rows, values);
        for (int r = 0; r < Tile::kRows; ++r) values[r] += sums[i][r];
        write_floats(y, first + i, row, rows, values);
      }
    });
  }
}

}  // namespace nybble::cpu
