#include "checkpoint/layers/fidelity.h"

#include <cmath>

namespace nybble {

Difference difference_of(const std::vector<float>& found, const std::vector<float>& expected) {
  Difference difference;
  for (size_t i = 0; i < found.size(); ++i) difference.add(found[i], expected[i]);
  return difference;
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
