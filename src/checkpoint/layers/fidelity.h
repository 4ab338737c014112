// What rounding has cost a layer, and the report that says so.
#pragma once

#include <map>

#include "checkpoint/files/json.h"
#include "quant/compare.h"

namespace nybble {

/// Of values in host memory.
Difference difference_of(const std::vector<float>& found, const std::vector<float>& expected);

struct LayerReport {
  std::string name, format;
  int64_t weights;
  size_t bytes;  // As stored, without the bias.
  double relative_error, probe_cosine;
  std::optional<int64_t> changed_weights;  // By one of S2-Pro's files.
};

/// The layers, their totals, and what was `kept` by reason.
Json describe_reports(const std::vector<LayerReport>& layers,
                      const std::map<std::string, std::vector<std::string>>& kept);

}  // namespace nybble
