#include "quant/transforms.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "formats/elements.h"

namespace nybble {
namespace {

void multiply_by_sylvester(std::span<double> v) {
  for (size_t half = 1; half < v.size(); half *= 2) {
    for (size_t first = 0; first < v.size(); first += 2 * half) {
      for (size_t i = first; i < first + half; ++i) {
        const double a = v[i], b = v[i + half];
        v[i] = a + b, v[i + half] = a - b;
      }
    }
  }
}

void multiply_by(const Matrix& matrix, bool transposed, std::vector<double>& v) {
  std::vector<double> out(v.size());
  std::vector<float> row(v.size());
  for (int64_t i = 0; i < matrix.rows; ++i) {
    read_floats(matrix, i, 0, matrix.cols, row.data());
    if (transposed) {
      out[i] = std::inner_product(v.begin(), v.end(), row.begin(), 0.0);
    } else {
      for (size_t j = 0; j < v.size(); ++j) out[j] += v[i] * row[j];
    }
  }
  v = std::move(out);
}

}  // namespace

void multiply_blocks(const BlockMatrix& h, std::span<double> values) {
  const auto place = [&](int64_t i) { return h.permutation.empty() ? i : h.permutation[i]; };
  const double norm = h.unnormalised ? 1 : 1 / std::sqrt(static_cast<double>(h.size));
  std::vector<double> run(h.size);
  for (int64_t first = 0; first < std::ssize(values); first += h.size) {
    for (int64_t i = 0; i < h.size; ++i) run[place(i)] = values[first + i];
    h.matrix.data != nullptr ? multiply_by(h.matrix, h.transposed, run) : multiply_by_sylvester(run);
    for (int64_t i = 0; i < h.size; ++i) values[first + i] = run[place(i)] * norm;
  }
}

void rotate_back(std::span<const int64_t> pairs, std::span<const double> cosines,
                 std::span<const double> sines, int group, std::span<double> values) {
  const int64_t cols = std::ssize(values);
  for (int64_t layer = std::ssize(pairs) - cols; layer >= 0; layer -= cols) {
    for (int64_t first = 0; first < cols; first += group) {
      for (int64_t t = layer + first; t < layer + first + group; t += 2) {
        double &a = values[first + pairs[t]], &b = values[first + pairs[t + 1]];
        const double c = cosines[t / 2], s = sines[t / 2], old = a;
        a = c * old - s * b, b = c * b + s * old;
      }
    }
  }
}

}  // namespace nybble
