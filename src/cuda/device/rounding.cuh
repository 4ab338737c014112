// Rounds the few tokens of a decode step to the wide form of formats/input.h. All that counts here is the
// time from the input's arrival to the last store, so the work is spread thin: a lane takes one chunk at a
// time.
#pragma once

#include "cuda/device/operands.cuh"
#include "cuda/device/range.cuh"
#include "cuda/device/split_norm.cuh"

namespace nybble::cuda {

/// Whole warps that share a token.
struct Team {
  int thread, threads;

  NYBBLE_DEVICE int first_col() const { return kInputChunk * thread; }
  NYBBLE_DEVICE int step() const { return kInputChunk * threads; }
};

/// Calls `work` with the mode as a constant. A warp that is alone on its scheduler pays for every branch in
/// full, so code for all modes at once takes up to a microsecond longer. Inputs round alike for w8a8 and fp8.
#pragma nv_exec_check_disable
template <class Work>
NYBBLE_HD auto with_mode(Activations mode, const Work& work) {
  using enum Activations;
  switch (mode) {
    case nvfp4: return work(std::integral_constant<Activations, nvfp4>());
    case mxfp4: return work(std::integral_constant<Activations, mxfp4>());
    case mxfp8: return work(std::integral_constant<Activations, mxfp8>());
    case fp8_tensor: return work(std::integral_constant<Activations, fp8_tensor>());
    case fp8_block: return work(std::integral_constant<Activations, fp8_block>());
    case fp8_block_e8m0: return work(std::integral_constant<Activations, fp8_block_e8m0>());
    default: return work(std::integral_constant<Activations, fp8>());
  }
}

struct TokenMeasures {
  float inverse_rms;  // What the norm scales it by.
  float warp_max;     // The finite_max() of this warp's part of all its channels.
};

/// One token of a matrix that has_whole_chunks(). If kNormed, it first goes through the second half of a
/// norm. All methods are called by whole warps.
template <DType kType, bool kNormed = false>
class InputToken {
 public:
  template <int kCount>
  struct Loaded {
    Chunks<kCount, 4> values, weights;
  };

  NYBBLE_DEVICE InputToken(const Matrix& x, int token, const SplitNorm* norm = nullptr)
      : row_(static_cast<const uint16_t*>(x.data) + token * x.stride),
        norm_(norm),
        cols_(static_cast<int>(x.cols)),
        token_(token) {}

  /// Waits for the previous kernel, and asks for what write() begins with. The prefetch is there for its
  /// address, which the assembler would otherwise work out after the wait.
  template <int kCount>
  NYBBLE_DEVICE Loaded<kCount> first_chunks(Range cols, Team team) const {
    const int col = cols.begin + team.first_col();
    ptx::prefetch(row_ + min(col, cols_ - 1));
    wait_for_input();
    return load<kCount>(col, team.step());
  }

  NYBBLE_DEVICE float inverse_rms() const {
    if constexpr (kNormed) return inverse_rms_of(*norm_, token_);
    return 1;
  }

  /// With kLoads in flight.
  template <int kLoads>
  NYBBLE_DEVICE TokenMeasures measure(Team team) const {
    int col = team.first_col();
    Loaded<kLoads> loaded = load<kLoads>(col, team.step());
    const float scale = inverse_rms();
    uint32_t tops[4] = {};
#pragma unroll 1
    for (;; loaded = load<kLoads>(col, team.step())) {
      raise(tops, normalised(loaded, scale));
      col += kLoads * team.step();
      if (!any_below(col, cols_)) return {scale, warp_max(tops)};
    }
  }

  /// The same, given the first_chunks() of `cols`. That may spare loading them again.
  template <int kLoads, int kCount>
  NYBBLE_DEVICE TokenMeasures measure(Team team, Range cols, const Loaded<kCount>& first) const {
    if (cols.begin != 0 || cols_ > kCount * team.step()) return measure<kLoads>(team);
    const float scale = inverse_rms();
    uint32_t tops[4] = {};
    raise(tops, normalised(first, scale));
    return {scale, warp_max(tops)};
  }

  /// Writes `cols`, which are whole pieces, into the row that starts at `out`.
  template <int kCount>
  NYBBLE_DEVICE void write(const InputQuantizer& q, Range cols, Team team, Loaded<kCount> queue,
                           float inverse_rms, float scale, std::byte* out) const {
    const int block_lanes = has_block_scales(q.layout.mode) ? q.layout.block() / kInputChunk : 1;
#pragma unroll 1
    for (int col = cols.begin + team.first_col(); any_below(col, cols.end); col += team.step()) {
      const int later = col + kCount * team.step();
      const auto chunk = normalised(shift(queue, load<1>(later < cols.end ? later : cols_, 0)), inverse_rms);
      float values[kInputChunk];
#pragma unroll
      for (int i = 0; i < kInputChunk; ++i) values[i] = chunk.at(kType, 0, i);
      float top = largest(chunk.words[0]);
      const bool is_tame = top < kLargestTame;
      if (!is_tame) top = finite_max(values, kInputChunk);
#pragma unroll
      for (int lanes = 1; lanes < kInputPiece / kInputChunk; lanes *= 2) {
        if (lanes < block_lanes) top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
      }
      if (col < cols.end) q.write_chunk(out + 2 * col, values, top, scale, is_tame);
    }
  }

 private:
  using Two = Pair<kType>;

  /// Whether any lane's column is, given this one's.
  NYBBLE_DEVICE static bool any_below(int col, int end) {
    return col - kInputChunk * ptx::lane_index() < end;
  }

  template <int kCount>
  NYBBLE_DEVICE Loaded<kCount> load(int col, int step) const {
    Loaded<kCount> loaded{};
#pragma unroll
    for (int i = 0; i < kCount; ++i, col += step) {
      ptx::load_global_if(col < cols_, row_ + col, loaded.values.words[i]);
      if constexpr (kNormed) {
        ptx::load_global_if(col < cols_, static_cast<const uint16_t*>(norm_->norm.weight.data) + col,
                            loaded.weights.words[i]);
      }
    }
    return loaded;
  }

  /// Puts `last` at the end of the queue, and returns what was its first.
  template <int kCount>
  NYBBLE_DEVICE static Loaded<1> shift(Loaded<kCount>& queue, Loaded<1> last) {
    const auto trade = [](uint32_t& a, uint32_t& b) {
      const uint32_t was = a;
      a = b, b = was;
    };
#pragma unroll
    for (int i = 4 * kCount - 1; i >= 0; --i) {
      trade(queue.values.words[i / 4][i % 4], last.values.words[0][i % 4]);
      trade(queue.weights.words[i / 4][i % 4], last.weights.words[0][i % 4]);
    }
    return last;
  }

  template <int kCount>
  NYBBLE_DEVICE Chunks<kCount, 4> normalised(const Loaded<kCount>& loaded, float scale) const {
    if constexpr (kNormed) {
      return Operands<kType, kCount, 4>(loaded.values)
          .result(ProducerKind::rms_norm, norm_->norm.style, loaded.weights, {scale});
    }
    return loaded.values;
  }

  template <int kCount>
  NYBBLE_DEVICE static void raise(uint32_t (&tops)[4], const Chunks<kCount, 4>& chunks) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      tops[i % 4] = Two::finite_max(tops[i % 4], chunks.words[i / 4][i % 4]);
  }

  /// The largest magnitude, or NaN if there is one.
  NYBBLE_DEVICE static float largest(const uint32_t (&pairs)[4]) {
    const uint32_t tops = Two::largest(Two::largest(pairs[0], pairs[1]), Two::largest(pairs[2], pairs[3]));
    return Two::to_floats(Two::largest(tops, tops >> 16)).x;
  }

  NYBBLE_DEVICE static float warp_max(const uint32_t (&tops)[4]) {
    return float_of(__reduce_max_sync(~0U, bits_of(largest(tops))));
  }

  const uint16_t* row_;
  const SplitNorm* norm_;
  int cols_, token_;
};

}  // namespace nybble::cuda
