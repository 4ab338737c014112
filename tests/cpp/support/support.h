// Host-side operands for tests, and ways to run them on any device.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "formats/format.h"
#include "nybble/nybble.h"
#include "ops/buffer.h"

namespace nybble::test {

using Bytes = std::vector<uint8_t>;
using Rng = std::mt19937_64;

constexpr Format kFormats[] = {Format::nvfp4, Format::mxfp4,      Format::mxfp8,
                               Format::fp8,   Format::fp8_tensor, Format::fp8_block};

int64_t uniform(Rng& rng, int64_t low, int64_t high);

/// A dense matrix. The gaps between rows, and `offset` elements before the first, hold NaN.
struct Dense {
  DType dtype;
  int64_t rows, cols, stride, offset;
  Bytes bytes;

  Dense(DType dtype, int64_t rows, int64_t cols, int64_t gap = 0, int64_t offset = 0);
  Dense& randomize(Rng& rng, float deviation = 1);
  Dense& fill(float value);

  float at(int64_t row, int64_t col) const;
  void set(int64_t row, int64_t col, float value);
  MutableMatrix view_of(void* copy) const;
  Matrix view() const;
};

/// A weight in its portable form.
struct HostWeight {
  WeightShape shape;
  Bytes codes, block_scales;
  std::vector<float> row_scales;
  bool divide = false;

  /// Zero codes and unit scales.
  explicit HostWeight(const WeightShape& shape);

  /// Every finite code, with scales that differ from block to block and from row to row.
  HostWeight& randomize(Rng& rng);

  Weight view() const { return {shape, codes.data(), block_scales.data(), row_scales.data(), divide}; }
  bool operator==(const HostWeight& other) const;
};

template <class T>
Buffer upload(const std::vector<T>& values, const Device& device) {
  Buffer buffer(values.size() * sizeof(T), device);
  buffer.copy_from(values.data());
  return buffer;
}

Bytes download(const Buffer& buffer);

struct OwnedPacked {
  Buffer buffer;
  PackedWeight weight;
};

HostWeight quantize_on(const Device& device, const Dense& source, Format format,
                       const QuantizeOptions& options = {});
Dense dequantize_on(const Device& device, const HostWeight& weight, DType dtype);
OwnedPacked pack_on(const Device& device, const HostWeight& weight);
HostWeight unpack_on(const Device& device, const PackedWeight& packed);

/// The parameter says whether it is the GPU.
class OnEitherDevice : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  }

  static Device device() { return GetParam() ? Device::cuda() : Device::cpu(); }
};

inline std::string device_name(const testing::TestParamInfo<bool>& info) {
  return info.param ? "gpu" : "cpu";
}

/// Succeeds if `work` throws an Error whose message contains `text`.
template <class Work>
testing::AssertionResult refuses(std::string_view text, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the error was: " << error.what();
  }
  return testing::AssertionFailure() << "there was no error";
}

}  // namespace nybble::test
