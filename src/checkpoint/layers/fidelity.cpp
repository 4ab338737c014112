#include "checkpoint/layers/fidelity.h"

#include <cmath>
#include <random>

#include "quant/pass.h"

namespace nybble {

void Difference::add(std::span<const float> found, std::span<const float> expected) {
  for (size_t i = 0; i < found.size(); ++i) {
    const double a = found[i], b = expected[i];
    found_squares += a * a, expected_squares += b * b, products += a * b, error_squares += (a - b) * (a - b);
  }
}

double Difference::relative_error() const {
  return error_squares == 0 ? 0 : expected_squares == 0 ? 1 : std::sqrt(error_squares / expected_squares);
}

double Difference::cosine() const {
  return error_squares == 0 ? 1 : products == 0 ? 0 : products / std::sqrt(found_squares * expected_squares);
}

std::vector<float> probe_input(int64_t cols) {
  std::mt19937 bits(0);  // NOLINT(bugprone-random-generator-seed): reports must repeat.
  std::vector<float> signs(cols * kProbeTokens);
  for (float& sign : signs) sign = bits() % 2 == 0 ? 1 : -1;
  return signs;
}

void Fidelity::add(const Weight& rounded, const Matrix& source) {
  const int64_t rows = source.rows, cols = source.cols;
  const std::vector<float> probe = probe_input(cols);
  std::vector<float> values(rows * cols), expected(cols);
  dequantize(rounded, {values.data(), DType::f32, rows, cols});
  for (int64_t row = 0; row < rows; ++row) {
    const std::span found(&values[row * cols], cols);
    read_floats(source, row, 0, cols, expected.data());
    float ours[kProbeTokens] = {}, theirs[kProbeTokens] = {};
    for (int64_t col = 0; col < cols; ++col) {
      for (int token = 0; token < kProbeTokens; ++token) {
        const float x = probe[col * kProbeTokens + token];
        ours[token] += found[col] * x, theirs[token] += expected[col] * x;
      }
    }
    weights.add(found, expected);
    probed.add(ours, theirs);
  }
}

Json describe_reports(const std::vector<LayerReport>& layers,
                      const std::map<std::string, std::vector<std::string>>& kept) {
  const auto described = [](const LayerReport& layer) {
    Json entry{{"weights", layer.weights},
               {"bytes", layer.bytes},
               {"bits_per_weight", 8.0 * static_cast<double>(layer.bytes) /
                                       static_cast<double>(std::max<int64_t>(layer.weights, 1))},
               {"relative_error", layer.relative_error},
               {"probe_cosine", layer.probe_cosine}};
    if (layer.changed_weights) entry["changed_weights"] = *layer.changed_weights;
    return entry;
  };
  Json report{{"layers", Json::array()}, {"kept", kept}};
  LayerReport total{.probe_cosine = 1};
  double squares = 0;
  for (const LayerReport& layer : layers) {
    report["layers"].push_back(described(layer));
    report["layers"].back().update({{"name", layer.name}, {"format", layer.format}});
    total.weights += layer.weights, total.bytes += layer.bytes;
    squares += layer.relative_error * layer.relative_error * static_cast<double>(layer.weights);
    total.relative_error = std::sqrt(squares / static_cast<double>(total.weights));
    total.probe_cosine = std::min(total.probe_cosine, layer.probe_cosine);
    if (layer.changed_weights)
      total.changed_weights = total.changed_weights.value_or(0) + *layer.changed_weights;
  }
  report["total"] = described(total);
  return report;
}

}  // namespace nybble
