// One sublayer's gated delta rule as the kernels see it. The CPU and the GPU share its arithmetic.
#pragma once

#include "backend/product.h"
#include "backend/prologue.h"
#include "backend/tokens.h"

namespace nybble {

struct DeltaJob : DeltaHeads {
  Tokens tokens;
  DeltaCache cache;  // Its pool has strides and a type even without a table.
  int group;         // Value heads for each key head.
  Matrix in;
  MutableMatrix out;

  /// If the back end takes them, the rows that give b and a, and their input. `in` then lacks those two.
  Matrix gate_rows[2];
  SplitNorm gate_input;

  enum Part : uint8_t { query, key, value };

  /// A value head, which is the `within`-th of its key head. Finding that takes a division, so it is done
  /// once.
  struct Head {
    int index, key, within;
  };

  NYBBLE_HD Head head(int index) const { return {index, index / group, index % group}; }
  NYBBLE_HD int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  NYBBLE_HD int inputs() const { return first_gate() + 2 * value_heads; }
  NYBBLE_HD int dim_of(int part) const { return part == value ? value_dim : key_dim; }

  // Each of these is the first of a value head's.

  /// In the convolution.
  NYBBLE_HD int channel_of(int part, Head head) const {
    return part * key_heads * key_dim + (part == value ? head.index * value_dim : head.key * key_dim);
  }

  /// In `in`, as are the next three.
  NYBBLE_HD int column_of(int part, Head head) const {
    if (!grouped) return channel_of(part, head);
    return head.key * 2 * (key_dim + group * value_dim) + part * key_dim +
           (part == value ? head.within * value_dim : 0);
  }

  NYBBLE_HD int z_column(Head head) const { return column_of(value, head) + together() * value_dim; }
  NYBBLE_HD int b_column(Head head) const {
    return first_gate() + head.index + (grouped ? head.key * group : 0);
  }
  NYBBLE_HD int a_column(Head head) const { return b_column(head) + together(); }

  NYBBLE_HD bool is_pooled() const { return cache.pool.table != nullptr; }

  /// In a pool, its `sequence` is the slot.
  NYBBLE_HD TokenRun run(int index) const {
    const int slot = is_pooled() ? cache.pool.table[index] : 0;
    const TokenRun run = tokens.run(index);
    if (!is_pooled() || !run.valid) return run;
    if (slot < 0 || slot >= cache.pool.slots) return {run.first_row, run.rows};
    return {run.first_row, run.rows, slot, run.first_position, true};
  }
  NYBBLE_HD TokenRun run_of(int row) const { return is_pooled() ? run(row) : tokens.run_of(row); }

  /// After the token at `position`, as [value_dim][key_dim].
  NYBBLE_HD MutableMatrix state(int sequence, int head, int position) const {
    const DType dtype = cache.pool.state_type;
    const int64_t index = int64_t{cache.history == 1 ? 0 : position % cache.history} * value_heads + head;
    const int64_t first = sequence * cache.pool.state_stride + index * value_dim * key_dim;
    return {static_cast<char*>(cache.states) + first * size_of(dtype), dtype, value_dim, key_dim, key_dim};
  }

  /// The convolution's latest inputs. Outside a pool they are a ring, so a step writes no row that it reads.
  NYBBLE_HD int kept_rows() const { return kPastInputs + (is_pooled() ? 0 : cache.history); }
  NYBBLE_HD MutableMatrix kept_inputs(int sequence) const {
    char* const first =
        static_cast<char*>(cache.inputs) + sequence * cache.pool.input_stride * size_of(in.dtype);
    return {first, in.dtype, kept_rows(), channels(), channels()};
  }

  /// Where the token at `position` is among them, while its sequence has this length.
  NYBBLE_HD int kept_row(int position, int length) const {
    return is_pooled() ? position - length + kPastInputs : position % kept_rows();
  }

  /// The rows of a sequence's last three inputs, oldest first.
  struct PastRows {
    int oldest, all;

    NYBBLE_HD int operator[](int i) const { return oldest + i < all ? oldest + i : oldest + i - all; }
  };
  NYBBLE_HD PastRows past_rows(int length) const {
    return {is_pooled() ? 0 : (length + cache.history) % kept_rows(), kept_rows()};
  }

  NYBBLE_HD int first_gate() const { return channels() + value_heads * value_dim; }

 private:
  NYBBLE_HD int together() const { return grouped ? group : value_heads; }
};

/// From the convolution's sum.
NYBBLE_HD float convolved(DType dtype, float sum) {
  const float rounded = round_to(dtype, sum);
  return round_to(dtype, rounded * sigmoid(rounded));
}

/// One token's scalars in one head. With the old state's row s, and q and k as the convolution gives them:
/// the row becomes decay s + change() k, and its output is output().
struct DeltaStep {
  float decay, beta;
  float query_scale, key_scale;
  float query_key;  // q . k

  /// `squares` are those of q and of k.
  NYBBLE_HD static DeltaStep of(DType dtype, float a, float b, float log_rate, int key_dim,
                                const float (&squares)[2], float query_key) {
    constexpr float kEpsilon = 1e-6F;
    const float softplus = a > 20 ? a : log1pf(expf(a));
    return {expf(-expf(log_rate) * softplus), round_to(dtype, sigmoid(b)),
            inverse_rms((squares[0] + kEpsilon) * static_cast<float>(key_dim), 1, 0),
            inverse_rms(squares[1], 1, kEpsilon), query_key};
  }

  NYBBLE_HD float change(float value, float row_key) const {
    return beta * (value - decay * row_key * key_scale) * key_scale;
  }

  NYBBLE_HD float output(float change, float row_query) const {
    return (decay * row_query + change * query_key) * query_scale;
  }
};

/// `scale` is the head's inverse_rms().
NYBBLE_HD float gated_output(DType dtype, float output, float z, const Norm& norm, float weight,
                             float scale) {
  return round_to(dtype, normalised(norm.style, dtype, output, weight, scale)) * (z * sigmoid(z));
}

}  // namespace nybble
