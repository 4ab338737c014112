// Producers and transforms on the CPU, a token at a time.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "backend/prologue.h"
#include "cpu/operations.h"
#include "cpu/wide.h"

namespace nybble::cpu {
namespace {

using Values = std::vector<float>;

/// Padded with zeros to whole groups. An empty matrix is all zeros.
Values row_of(const Matrix& matrix, int64_t row, int64_t cols) {
  Values values(round_up(cols, kTransformGroup));
  if (matrix.data != nullptr) read_floats(matrix, row, 0, matrix.cols, values.data());
  return values;
}

void write_row(const MutableMatrix& matrix, int64_t row, const Values& values) {
  if (matrix.data != nullptr) write_floats(matrix, row, 0, matrix.cols, values.data());
}

/// In F64, and in lanes, so that it vectorises. The rows are padded with zeros.
template <ProducerKind kKind, DType kType>
float sum_of_squares(const float* x, const float* other, int64_t count, NormStyle style) {
  constexpr int kLanes = 16;
  double lanes[kLanes] = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < kLanes; ++i) {
      const double value =
          kKind == ProducerKind::rms_norm ? norm_input(style, kType, x[k + i], other[k + i]) : x[k + i];
      lanes[i] += value * value;
    }
  }
  return static_cast<float>(std::accumulate(lanes, lanes + kLanes, 0.0));
}

template <ProducerKind kKind, DType kType>
void produce_values(const Norm& norm, int64_t cols, const Values& other, Values& x) {
  constexpr bool kNormalises = kKind == ProducerKind::rms_norm || kKind == ProducerKind::gated_norm;
  const int64_t span = kKind == ProducerKind::gated_norm ? kGatedNormChannels : cols;
  const Values weights = kNormalises ? row_of(norm.weight, 0, span) : Values();
  const NormStyle style = norm.style;
  for (int64_t first = 0; first < cols; first += span) {
    float* values = &x[first];
    const float* others = &other[first];
    const float scale = kNormalises ? inverse_rms(sum_of_squares<kKind, kType>(values, others, span, style),
                                                  span, norm.epsilon)
                                    : 1;
    for (int64_t k = 0; k < span; ++k) {
      values[k] = round_to(
          kType, produced(kKind, kType, values[k], others[k], style, kNormalises ? weights[k] : 1, scale));
    }
  }
}

Values produce_token(const Prologue& job, int64_t token) {
  const Producer& producer = job.producer;
  const int64_t cols = job.x.cols;
  Values x = row_of(job.x, token, cols);
  if (producer.kind == ProducerKind::none) return x;
  const Values other = row_of(producer.other, token, cols);
  if (producer.sum.data != nullptr) {
    Values added = x;
    for (int64_t k = 0; k < cols; ++k) added[k] += other[k];
    write_row(producer.sum, token, added);
  }
  with_dtype(job.x.dtype, [&](auto type) {
    using enum ProducerKind;
    constexpr DType kType = decltype(type)::value;
    switch (producer.kind) {
      case rms_norm: return produce_values<rms_norm, kType>(producer.norm, cols, other, x);
      case silu_product: return produce_values<silu_product, kType>(producer.norm, cols, other, x);
      case gelu_product: return produce_values<gelu_product, kType>(producer.norm, cols, other, x);
      case sigmoid_gate: return produce_values<sigmoid_gate, kType>(producer.norm, cols, other, x);
      case gated_norm: return produce_values<gated_norm, kType>(producer.norm, cols, other, x);
      default: return produce_values<add, kType>(producer.norm, cols, other, x);
    }
  });
  return x;
}

void multiply_by_matrix(const float* matrix, int64_t block, int64_t cols, Values& values) {
  Values out(values.size());
  for (int64_t k = 0; k < cols; ++k) {
    const float value = values[k], *row = matrix + k % block * block;
    float* run = &out[k / block * block];
    for (int64_t j = 0; j < block; ++j) run[j] += value * row[j];
  }
  values = std::move(out);
}

/// The butterflies of a Hadamard transform that reach beyond a group.
void mix_groups(int64_t block, Values& values) {
  for (int64_t distance = kTransformGroup; distance < block; distance *= 2) {
    for (int64_t k = 0; k < std::ssize(values); ++k) {
      if ((k & distance) != 0) continue;
      const float a = values[k], b = values[k + distance];
      values[k] = a + b, values[k + distance] = a - b;
    }
  }
}

void run_table(const std::byte* table, int steps, float* group) {
  std::array<float, kTransformGroup> held;
  std::copy_n(group, kTransformGroup, held.begin());
  for (int64_t step = 0; step < steps; ++step) {
    const std::byte* at = table + kTableSteps + step * kStepBytes;
    for (int i = 0; i < kTransformGroup; i += 2)
      turn(held[i], held[i + 1], load<float>(at, i), load<float>(at, i + 1));
    if (step + 1 == steps) break;
    float sent[2][32];
    for (int lane = 0; lane < 32; ++lane) {
      const int crossed = Route{load<uint16_t>(at + kStepRoutes, lane)}.sends_crossed();
      sent[crossed][lane] = held[4 * lane + 1], sent[1 - crossed][lane] = held[4 * lane + 3];
    }
    for (int lane = 0; lane < 32; ++lane) {
      const Route route{load<uint16_t>(at + kStepRoutes, lane)};
      const int crossed = route.takes_crossed();
      held[4 * lane + 1] = sent[crossed][route.source(crossed)];
      held[4 * lane + 3] = sent[1 - crossed][route.source(1 - crossed)];
    }
  }
  for (int i = 0; i < kTransformGroup; ++i) {
    group[load<uint8_t>(table + kTableChannels, i)] = held[i] * load<float>(table, i);
  }
}

Values transformed(const Transform& transform, Values values) {
  const TransformLayout layout(transform);
  const auto* bytes = static_cast<const std::byte*>(transform.data);
  for (int64_t k = 0; k < transform.cols; ++k) values[k] *= load<float>(bytes, k);
  if (layout.has_matrix) {
    multiply_by_matrix(reinterpret_cast<const float*>(bytes + layout.matrix()), layout.block, transform.cols,
                       values);
  } else {
    mix_groups(layout.block, values);
  }
  for (int group = 0; group < layout.groups && layout.steps > 0; ++group) {
    run_table(bytes + layout.table(group), layout.steps, &values[int64_t{group} * kTransformGroup]);
  }
  return values;
}

}  // namespace

void produce(const Prologue& job) {
  for_each_wide(job.x.rows, 32 * job.x.rows * job.x.cols, [&](int64_t token) {
    const Values plain = produce_token(job, token);
    write_row(job.plain, token, plain);
    for (const Target& target : std::span(job.targets, job.count)) {
      if (target.transform.data == nullptr) {
        write_row(target.values, token, plain);
      } else {
        write_row(target.values, token, transformed(target.transform, plain));
      }
    }
  });
}

}  // namespace nybble::cpu
