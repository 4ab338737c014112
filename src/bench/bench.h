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

constexpr std::array<Layer, 2> kLayers{{
    {"4B", {{{"qkv", 6144, 2560}, {"o", 2560, 4096}, {"gate_up", 19456, 2560}, {"down", 2560, 9728}}}},
    {"70B", {{{"qkv", 10240, 8192}, {"o", 8192, 8192}, {"gate_up", 57344, 8192}, {"down", 8192, 28672}}}},
}};

struct Request {
  Layer layer;
  std::vector<Format> formats;
  std::vector<int64_t> tokens;
  Kernel kernel = Kernel::automatic;
};

/// One contender on one layer at one batch size. Times are in microseconds.
struct Result {
  std::string subject;  // A format, "cublas_bf16", "cublas_fp8", or "floor_" and a format.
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
