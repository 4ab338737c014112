// For the tests of producers, fused layers and the decoder: operands on either device, and FP64 references
// that are written from the definitions and share nothing with the kernels.
#pragma once

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>

#include "products.h"

namespace nybble::test {

using Row = std::vector<double>;
using Rows = std::vector<Row>;

inline Row row_of(const Dense& matrix, int64_t index) {
  Row row(matrix.cols);
  for (int64_t k = 0; k < matrix.cols; ++k) row[k] = matrix.at(index, k);
  return row;
}

inline Rows rows_of(const Dense& matrix) {
  Rows rows(matrix.rows);
  for (int64_t i = 0; i < matrix.rows; ++i) rows[i] = row_of(matrix, i);
  return rows;
}

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}
inline double rms(const Row& row) { return std::sqrt(dot(row, row) / static_cast<double>(row.size())); }
inline double silu(double value) { return value / (1 + std::exp(-value)); }
inline double step_of(DType dtype) {
  return dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f16 ? 0x1p-11 : 0x1p-20;
}

inline Row times(const Rows& matrix, const Row& x) {
  Row y(matrix.size());
  for (size_t i = 0; i < y.size(); ++i) y[i] = dot(matrix[i], x);
  return y;
}

inline Row plus(Row a, const Row& b) {
  for (size_t i = 0; i < b.size(); ++i) a[i] += b[i];
  return a;
}

inline Row normalised(Row x, const Row& weight, double epsilon) {
  const double scale = 1 / std::sqrt(rms(x) * rms(x) + epsilon);
  for (size_t k = 0; k < weight.size(); ++k) x[k] *= scale * weight[k];
  return x;
}

/// Each element is within `own` of itself and `shared` of its row's RMS.
inline testing::AssertionResult is_near(const Rows& found, const Rows& expected, double own, double shared) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const double floor = shared * rms(expected[i]) + 0x1p-24;
    for (size_t k = 0; k < expected[i].size(); ++k) {
      if (std::abs(found[i][k] - expected[i][k]) <= own * std::abs(expected[i][k]) + floor) continue;
      return testing::AssertionFailure() << "token " << i << ", channel " << k << ": expected "
                                         << expected[i][k] << ", found " << found[i][k];
    }
  }
  return testing::AssertionSuccess();
}

struct HostTransform {
  int64_t cols = 0, block = 0;
  std::vector<float> scales, matrix, angles;
  std::vector<int16_t> pairs;

  static HostTransform random(Rng& rng, int64_t cols, bool scaled, int64_t block, bool dense, int layers) {
    HostTransform t{cols, block};
    std::uniform_real_distribution<float> unit(-1, 1);
    t.scales.resize(scaled ? cols : 0), t.matrix.resize(dense ? block * block : 0),
        t.angles.resize(layers * cols / 2);
    for (float& scale : t.scales) scale = std::exp2(unit(rng));
    for (float& element : t.matrix) element = unit(rng) * std::sqrt(3.F / static_cast<float>(block));
    for (float& angle : t.angles) angle = 4 * unit(rng);
    t.pairs.resize(layers * cols);
    for (auto group = t.pairs.begin(); group != t.pairs.end(); group += 128) {
      std::iota(group, group + 128, 0);
      if (rng() % 8 != 0) std::shuffle(group, group + 128, rng);  // Some layers repeat a pairing.
    }
    return t;
  }

  TransformSpec spec() const { return {cols, scales, block, matrix, pairs, angles}; }

  Row operator()(Row x) const {
    for (size_t k = 0; k < scales.size(); ++k) x[k] *= scales[k];
    const Row scaled = x;
    for (int64_t k = 0; k < cols && block > 0; ++k) {
      x[k] = 0;
      for (int64_t i = 0, j = k % block; i < block; ++i) {
        const double sylvester =
            (std::popcount(static_cast<uint64_t>(i & j)) % 2 == 0 ? 1 : -1) / std::sqrt(block);
        x[k] += scaled[k - j + i] * (matrix.empty() ? sylvester : matrix[i * block + j]);
      }
    }
    for (size_t t = 0; t < angles.size(); ++t) {
      const size_t base = 2 * t % cols / 128 * 128;
      double &a = x[base + pairs[2 * t]], &b = x[base + pairs[2 * t + 1]];
      const double c = std::cos(double{angles[t]}), s = std::sin(double{angles[t]});
      std::tie(a, b) = std::pair(c * a + s * b, c * b - s * a);
    }
    return x;
  }
};

/// A Projection and what it computes.
struct KnownProjection {
  Projection projection;
  Rows weight, down, up;
  Row bias;
  HostTransform transform, output_transform;

  /// `rounded` is the input after its transform and its mode.
  Row finish(const Row& x, const Row& rounded) const {
    return output_transform(plus(plus(times(weight, rounded), bias), times(up, times(down, x))));
  }
  Row operator()(const Row& x) const { return finish(x, transform(x)); }
};

class Steps : public OnEitherDevice {
 protected:
  static std::vector<DType> dtypes() {
    if (GetParam()) return {DType::bf16, DType::f16};
    return {DType::bf16, DType::f16, DType::f32};
  }

  /// Memory lasts as long as the test, and starts full of NaN.
  std::span<std::byte> memory(size_t bytes) {
    held_.emplace_back(bytes, device()).fill(0xFF);
    return held_.back().span();
  }

  template <class T>
  T* put(const std::vector<T>& values) {
    return reinterpret_cast<T*>(held_.emplace_back(upload(values, device())).data());
  }

  MutableMatrix put(const Dense& matrix) { return matrix.view_of(put(matrix.bytes)); }

  Transform put(const HostTransform& transform) {
    if (transform.cols == 0) return {};
    return pack_transform(transform.spec(), memory(transform_bytes(transform.spec())).data(), device());
  }

  /// It also fails the test if the gaps between rows were written.
  static Dense get(const Matrix& matrix) {
    Dense host(matrix.dtype, matrix.rows, matrix.cols, matrix.stride - matrix.cols), untouched = host;
    copy_bytes(host.bytes.data(), matrix.data, host.bytes.size(), device());
    EXPECT_EQ(Dense(host).fill(0).bytes, untouched.fill(0).bytes) << "wrote outside a matrix";
    return host;
  }

  template <class Args>
  std::span<std::byte> workspace_for(const Args& args) {
    return memory(workspace_bytes(args) + 1).subspan(1);
  }

  Dense random(DType dtype, int64_t rows, int64_t cols, float deviation = 1) {
    return Dense(dtype, rows, cols).randomize(rng_, deviation);
  }

  Dense norm_weight(DType dtype, int64_t cols) {
    Dense weight = random(dtype, 1, cols, 0.3F);
    for (int64_t k = 0; k < cols; ++k) weight.set(0, k, weight.at(0, k) + 1);
    return weight;
  }

  /// With outputs about as large as its inputs. No format makes it dense.
  KnownProjection projection(std::optional<Format> format, DType dtype, int64_t rows, int64_t cols,
                             bool biased, Activations mode = Activations::automatic) {
    KnownProjection known{{.activations = {mode}}};
    const Dense source = random(dtype, rows, cols, 1 / std::sqrt(static_cast<float>(cols)));
    if (format) {
      const HostWeight weight = quantize_on(Device::cpu(), source, *format);
      OwnedPacked packed = pack_on(device(), weight);
      known.weight = rows_of(
          dequantize_on(Device::cpu(), mode == Activations::w8a8 ? in_e4m3(weight) : weight, DType::f32));
      known.projection.weight = packed.weight;
      held_.push_back(std::move(packed.buffer));
    } else {
      known.weight = rows_of(source), known.projection.dense = put(source);
    }
    if (biased) {
      const Dense bias = random(dtype, 1, rows);
      known.bias = row_of(bias, 0), known.projection.bias = put(bias);
    }
    return known;
  }

  void rotate(KnownProjection& known) {
    known.transform = HostTransform::random(rng_, std::ssize(known.weight[0]), true, 0, false, 3);
    known.projection.transform = put(known.transform);
  }

  void correct(KnownProjection& known, DType dtype, int64_t rank) {
    const Dense down = random(dtype, rank, std::ssize(known.weight[0]), 0.05F),
                up = random(dtype, std::ssize(known.weight), rank, 0.2F);
    known.down = rows_of(down), known.up = rows_of(up);
    known.projection.down = put(down), known.projection.up = put(up);
  }

  Rng rng_{1};

 private:
  std::deque<Buffer> held_;
};

}  // namespace nybble::test
