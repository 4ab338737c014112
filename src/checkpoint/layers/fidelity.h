// What rounding has cost a layer, and the report that says so.
#pragma once

#include <map>
#include <span>

#include "checkpoint/files/json.h"
#include "nybble/weight.h"

namespace nybble {

/// How far one matrix is from another.
struct Difference {
  double found_squares = 0, expected_squares = 0, products = 0, error_squares = 0;

  void add(std::span<const float> found, std::span<const float> expected);
  double relative_error() const;
  double cosine() const;
};

constexpr int kProbeTokens = 8;

/// [cols, kProbeTokens] of 1 and -1, the same for every layer and on every machine.
std::vector<float> probe_input(int64_t cols);

struct Fidelity {
  Difference weights, probed;  // The second is of the outputs for probe_input().

  /// Of some rows, in host memory.
  void add(const Weight& rounded, const Matrix& source);
};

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
