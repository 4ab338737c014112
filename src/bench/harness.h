// Random operands, cold weights and a stopwatch, for either kind of device.
#pragma once

#include <functional>
#include <vector>

#include "nybble/nybble.h"
#include "ops/buffer.h"

namespace nybble::bench {

/// `count` roughly normal BF16 values, the same on every run.
Buffer random_bf16(int64_t count, const Device& device);

/// Copies of one weight that together exceed any cache, so that taking them in turn always reads DRAM.
class ColdCopies {
 public:
  ColdCopies(const Buffer& original, const Device& device);

  const std::byte* operator[](int call) const { return copies_[call % copies_.size()].data(); }
  size_t bytes() const { return copies_[0].size(); }
  int size() const { return static_cast<int>(copies_.size()); }

 private:
  std::vector<Buffer> copies_;
};

/// Quantises and packs a random weight. Sets `packed` but for its pointer.
ColdCopies random_weight(const WeightShape& shape, const Device& device, PackedWeight& packed);

class Stopwatch {
 public:
  /// On a GPU it makes its own stream.
  explicit Stopwatch(const Device& device);
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  const Device& device() const { return device_; }

  /// Microseconds per call(i), for i from 0 to `calls`: the median of seven runs after a warm-up.
  /// On a GPU the calls are captured in a graph, and its replays are timed with events.
  double time(int calls, const std::function<void(int)>& call) const;

 private:
  Device device_;
};

// GPU only.
void fill_random_on_gpu(uint16_t* values, int64_t count, const Device& device);

/// Reads `bytes` and does nothing else, as fast as we know how on Hopper.
void read_floor(const void* data, size_t bytes, const Device& device);

}  // namespace nybble::bench
