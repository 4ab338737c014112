// The measurements behind `nybble bench`. docs/performance.md gives the method.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "nybble/nybble.h"

namespace nybble::bench {

struct Projection {
  const char* name;
  int64_t rows, cols;
};

/// The four products of a decoder layer.
struct Layer {
  const char* name;
  std::array<Projection, 4> projections;
};

/// The kernels are tuned on the first two.
constexpr std::array<Layer, 4> kLayers{{
    {"4B", {{{"qkv", 6144, 2560}, {"o", 2560, 4096}, {"gate_up", 19456, 2560}, {"down", 2560, 9728}}}},
    {"70B", {{{"qkv", 10240, 8192}, {"o", 8192, 8192}, {"gate_up", 57344, 8192}, {"down", 8192, 28672}}}},
    {"0.5B", {{{"qkv", 1152, 896}, {"o", 896, 896}, {"gate_up", 9728, 896}, {"down", 896, 4864}}}},
    {"7B", {{{"qkv", 4608, 3584}, {"o", 3584, 3584}, {"gate_up", 37888, 3584}, {"down", 3584, 18944}}}},
}};

struct Subject {
  Format format;
  Activations activations;
};

/// "FORMAT" or "FORMAT:ACTIVATIONS".
Subject parse_subject(std::string_view text);

struct Request {
  Layer layer;
  std::vector<Subject> subjects;
  std::vector<int64_t> tokens;
  Kernel kernel = Kernel::automatic;
};

/// One contender on one layer at one batch size. Times are in microseconds.
struct Result {
  // A Subject, followed by ":product" if its input was quantised beforehand; "cublas_bf16", "cublas_fp8", or
  // "floor_" and a format.
  std::string subject;
  std::string kernel;
  int64_t tokens;  // Zero for a floor.
  double bytes;    // Of the weights.
  std::array<double, 4> alone;
  double chain;  // The four in turn.
};

using Sink = std::function<void(const Result&)>;

/// Names the device, for the record.
std::string describe(const Device& device);

void run(const Request& request, const Device& device, const Sink& sink);

}  // namespace nybble::bench
