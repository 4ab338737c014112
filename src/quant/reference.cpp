#include "quant/reference.h"

#include <cmath>

#include "formats/format.h"

namespace nybble {

double reference_weight(const Weight& weight, int64_t row, int64_t col) {
  const double value = double{element_at(weight, row, col)} * block_scale_at(weight, row, col);
  const auto scale = load<float>(weight.row_scales, row);
  return weight.row_scales_divide ? value / scale : value * scale;
}

ReferenceProduct reference_linear(const Weight& weight, const Matrix& x, const Matrix& bias) {
  const int64_t rows = weight.shape.rows, cols = weight.shape.cols;
  std::vector<float> inputs(x.rows * cols), offsets(rows);
  for (int64_t token = 0; token < x.rows; ++token) read_floats(x, token, 0, cols, &inputs[token * cols]);
  if (bias.data != nullptr) read_floats(bias, 0, 0, rows, offsets.data());

  ReferenceProduct product{std::vector<double>(x.rows * rows), std::vector<double>(x.rows * rows)};
#pragma omp parallel for
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<double> weights(cols);
    for (int64_t col = 0; col < cols; ++col) weights[col] = reference_weight(weight, row, col);
    for (int64_t token = 0; token < x.rows; ++token) {
      double sum = offsets[row], magnitude = std::abs(sum);
      for (int64_t col = 0; col < cols; ++col) {
        const double term = weights[col] * inputs[token * cols + col];
        sum += term, magnitude += std::abs(term);
      }
      product.values[token * rows + row] = sum;
      product.magnitudes[token * rows + row] = magnitude;
    }
  }
  return product;
}

}  // namespace nybble
