// Producers and transforms on the CPU, a token at a time.
#include <algorithm>
#include <array>
#include <vector>

#include "backend/prologue.h"
#include "cpu/operations.h"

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

Values produce_token(const Prologue& job, int64_t token) {
  const auto& [kind, others, norm, sum] = job.producer;
  const DType dtype = job.x.dtype;
  const int64_t cols = job.x.cols, span = kind == ProducerKind::gated_norm ? kGatedNormChannels : cols;
  Values x = row_of(job.x, token, cols);
  if (kind == ProducerKind::none) return x;
  const Values other = row_of(others, token, cols), weights = row_of(norm.weight, 0, span);
  if (sum.data != nullptr) {
    Values added = x;
    for (int64_t k = 0; k < cols; ++k) added[k] += other[k];
    write_row(sum, token, added);
  }
  for (int64_t first = 0; first < cols; first += span) {
    double squares = 0;
    for (int64_t k = first; k < first + span && norm.weight.data != nullptr; ++k) {
      const double value =
          kind == ProducerKind::rms_norm ? norm_input(norm.style, dtype, x[k], other[k]) : x[k];
      squares += value * value;
    }
    const float scale = inverse_rms(static_cast<float>(squares), span, norm.epsilon);
    for (int64_t k = first; k < first + span; ++k) {
      x[k] = round_to(dtype, produced(kind, dtype, x[k], other[k], norm.style, weights[k - first], scale));
    }
  }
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
  if (transform.data == nullptr) return values;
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
#pragma omp parallel for if (job.x.rows > 1)
  for (int64_t token = 0; token < job.x.rows; ++token) {
    const Values plain = produce_token(job, token);
    write_row(job.plain, token, plain);
    for (const Target& target : std::span(job.targets, job.count)) {
      write_row(target.values, token, transformed(target.transform, plain));
    }
  }
}

}  // namespace nybble::cpu
