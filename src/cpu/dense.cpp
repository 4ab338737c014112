// Products with unquantised matrices: corrections, and the layers that a checkpoint leaves as they are.
#include <vector>

#include "cpu/operations.h"
#include "formats/elements.h"

namespace nybble::cpu {

float dot(const float* a, const float* b, int64_t count) {
  constexpr int kLanes = 16;
  float sums[kLanes] = {}, total = 0;
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += a[k + i] * b[k + i];
  }
  for (; k < count; ++k) total += a[k] * b[k];
  for (const float sum : sums) total += sum;
  return total;
}

void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y) {
  constexpr int64_t kTokens = 32;  // They stay in L2.
  const int64_t cols = x.cols;
  std::vector<float> inputs(std::min(kTokens, x.rows) * cols);
  for (int64_t first = 0; first < x.rows; first += kTokens) {
    const int64_t tokens = std::min(kTokens, x.rows - first);
    for (int64_t i = 0; i < tokens; ++i) read_floats(x, first + i, 0, cols, &inputs[i * cols]);
#pragma omp parallel if (tokens * weight.rows * cols > 1 << 16)
    {
      std::vector<float> weights(cols);
#pragma omp for
      for (int64_t row = 0; row < weight.rows; ++row) {
        read_floats(weight, row, 0, cols, weights.data());
        for (int64_t i = 0; i < tokens; ++i) {
          float sum = 0;
          if (addend.data != nullptr) read_floats(addend, addend.rows > 1 ? first + i : 0, row, 1, &sum);
          sum += dot(&inputs[i * cols], weights.data(), cols);
          write_floats(y, first + i, row, 1, &sum);
        }
      }
    }
  }
}

}  // namespace nybble::cpu
