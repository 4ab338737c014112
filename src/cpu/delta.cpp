// The gated delta rule on the CPU. A task takes one head through all the tokens of one sequence.
#include "backend/delta.h"

#include <array>
#include <vector>

#include "cpu/operations.h"
#include "cpu/tile.h"
#include "cpu/wide.h"
#include "formats/slices.h"

namespace nybble::cpu {
namespace {

using DeltaHead = std::array<float, kMaxDeltaDim>;

/// One head's q, k or v.
class Convolution {
 public:
  Convolution(const DeltaJob& job, const TokenRun& run, int part, DeltaJob::Head head)
      : in_(job.in), column_(job.column_of(part, head)), dim_(job.dim_of(part)) {
    const int channel = job.channel_of(part, head);
    for (int d = 0; d < dim_; ++d) {
      for (int tap = 0; tap < kConvolutionTaps; ++tap)
        taps_[tap][d] = float_at(job.convolution, channel + d, tap);
    }
    for (int i = 0; i < kPastInputs; ++i) {
      if (run.first_position - kPastInputs + i >= 0)
        read_floats(job.kept_inputs(run.sequence), job.past_rows(run.first_position)[i], channel, dim_,
                    inputs_[i + 1].data());
    }
  }

  DeltaHead next(int row) {
    std::shift_left(inputs_.begin(), inputs_.end(), 1);
    read_floats(in_, row, column_, dim_, inputs_.back().data());
    DeltaHead sums{};
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      for (int d = 0; d < dim_; ++d) sums[d] += taps_[tap][d] * inputs_[tap][d];
    }
    with_dtype(in_.dtype, [&](auto type) {
      for (int d = 0; d < dim_; ++d) sums[d] = convolved(type(), sums[d]);
    });
    return sums;
  }

 private:
  const Matrix& in_;
  int column_, dim_;
  std::array<DeltaHead, kConvolutionTaps> taps_{}, inputs_{};
};

void run_head(const DeltaJob& job, const TokenRun& run, DeltaJob::Head head) {
  const DType dtype = job.in.dtype;
  const int64_t keys = job.key_dim, values = job.value_dim;
  Convolution parts[] = {
      {job, run, DeltaJob::query, head}, {job, run, DeltaJob::key, head}, {job, run, DeltaJob::value, head}};
  std::vector<float> state(values * keys);
  for (int64_t d = 0; d < values && run.first_position > 0; ++d)
    read_floats(job.state(run.sequence, head.index, run.first_position - 1), d, 0, keys, &state[d * keys]);
  DeltaHead weights, gates, outputs;
  read_floats(job.norm.weight, 0, 0, values, weights.data());

  for (int index = 0; index < run.rows; ++index) {
    const int row = run.first_row + index;
    const DeltaHead q = parts[0].next(row), k = parts[1].next(row), v = parts[2].next(row);
    const DeltaStep step = DeltaStep::of(
        dtype, float_at(job.in, row, job.a_column(head)) + float_at(job.time_bias, 0, head.index),
        float_at(job.in, row, job.b_column(head)), float_at(job.log_rates, 0, head.index), job.key_dim,
        {dot(q.data(), q.data(), keys), dot(k.data(), k.data(), keys)}, dot(q.data(), k.data(), keys));
    const MutableMatrix after = job.state(run.sequence, head.index, run.first_position + index);
    for (int64_t d = 0; d < values; ++d) {
      float* const own = &state[d * keys];
      const float change = step.change(v[d], dot(own, k.data(), keys));
      outputs[d] = round_to(dtype, step.output(change, dot(own, q.data(), keys)));
      NYBBLE_VECTOR_LOOP
      for (int64_t i = 0; i < keys; ++i) own[i] = step.decay * own[i] + change * k[i];
      if (index >= run.rows - job.cache.history) write_floats(after, d, 0, keys, own);
    }
    const float scale = inverse_rms(dot(outputs.data(), outputs.data(), values), values, job.norm.epsilon);
    read_floats(job.in, row, job.z_column(head), values, gates.data());
    for (int64_t d = 0; d < values; ++d)
      outputs[d] = gated_output(dtype, outputs[d], gates[d], job.norm, weights[d], scale);
    write_floats(job.out, row, head.index * values, values, outputs.data());
  }
}

void keep_inputs(const DeltaJob& job, const TokenRun& run) {
  const MutableMatrix kept = job.kept_inputs(run.sequence);
  if (job.is_pooled()) {
    const size_t bytes = (kPastInputs - 1) * kept.stride * size_of(kept.dtype);
    run.first_position > 0 ? memmove(kept.data, element_address(kept, 1, 0), bytes)
                           : memset(kept.data, 0, bytes);
  }
  for (int index = std::max(run.rows - job.kept_rows(), 0); index < run.rows; ++index) {
    const int slot = job.kept_row(run.first_position + index, run.end_position());
    for (int value_head = 0; value_head < job.value_heads; ++value_head) {
      const DeltaJob::Head head = job.head(value_head);
      for (int part = 0; part <= DeltaJob::value; ++part) {
        memcpy(element_address(kept, slot, job.channel_of(part, head)),
               element_address(job.in, run.first_row + index, job.column_of(part, head)),
               static_cast<size_t>(job.dim_of(part)) * size_of(job.in.dtype));
      }
    }
  }
}

}  // namespace

void run_delta(const DeltaJob& job) {
  const std::vector<float> not_numbers(job.out.cols, float_of(kNanBits));
  for (int row = 0; row < job.tokens.rows; ++row) {
    if (!job.run_of(row).valid) write_floats(job.out, row, 0, job.out.cols, not_numbers.data());
  }
  const int64_t runs = job.tokens.batch.runs;
  for_each_wide(runs * job.value_heads, 4 * job.out.rows * job.out.cols * job.key_dim, [&](int64_t task) {
    const TokenRun run = job.run(static_cast<int>(task / job.value_heads));
    if (run.valid) run_head(job, run, job.head(static_cast<int>(task % job.value_heads)));
  });
  for (int index = 0; index < runs; ++index) {
    if (const TokenRun run = job.run(index); run.valid) keep_inputs(job, run);
  }
}

}  // namespace nybble::cpu
