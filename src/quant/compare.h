// How far one matrix is from another, in its values and in its outputs for a probe.
#pragma once

#include <cmath>

#include "formats/elements.h"

namespace nybble {

struct Difference {
  double found_squares = 0, expected_squares = 0, products = 0, error_squares = 0;

  NYBBLE_HD void add(double found, double expected) {
    found_squares += found * found, expected_squares += expected * expected;
    products += found * expected, error_squares += (found - expected) * (found - expected);
  }

  void add(const Difference& other) {
    found_squares += other.found_squares, expected_squares += other.expected_squares;
    products += other.products, error_squares += other.error_squares;
  }

  double relative_error() const {
    return error_squares == 0 ? 0 : expected_squares == 0 ? 1 : std::sqrt(error_squares / expected_squares);
  }

  double cosine() const {
    return error_squares == 0 ? 1
           : products == 0    ? 0
                              : products / std::sqrt(found_squares * expected_squares);
  }
};

constexpr int kProbeTokens = 8;

struct Fidelity {
  Difference weights, probed;  // The second is of the outputs for the probe.

  void add(const Fidelity& other) { weights.add(other.weights), probed.add(other.probed); }
};

/// A piece is a whole row.
struct ComparePass {
  Matrix found, expected;
  const float* probe;  // [cols, kProbeTokens]
  Fidelity* rows;

  NYBBLE_HD void operator()(int64_t row, int64_t /*piece*/) const {
    constexpr int64_t kStep = 16;
    Fidelity sums;
    float outputs[2][kProbeTokens] = {};
    for (int64_t col = 0; col < found.cols; col += kStep) {
      const int64_t count = lesser(kStep, found.cols - col);
      float values[2][kStep];
      read_floats(found, row, col, count, values[0]), read_floats(expected, row, col, count, values[1]);
      for (int64_t i = 0; i < count; ++i) {
        sums.weights.add(values[0][i], values[1][i]);
        NYBBLE_VECTOR_LOOP
        for (int token = 0; token < kProbeTokens; ++token) {
          const float x = probe[(col + i) * kProbeTokens + token];
          outputs[0][token] += values[0][i] * x, outputs[1][token] += values[1][i] * x;
        }
      }
    }
    for (int token = 0; token < kProbeTokens; ++token) sums.probed.add(outputs[0][token], outputs[1][token]);
    rows[row] = sums;
  }
};

}  // namespace nybble
