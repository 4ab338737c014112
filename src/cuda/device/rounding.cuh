// Rounds the few tokens of a decode step to the wide form of formats/input.h. All that counts here is the
// time from the input's arrival to the last store, so the work is spread thin: a lane takes 16 channels.
#pragma once

#include "cuda/device/operands.cuh"
#include "cuda/device/range.cuh"
#include "cuda/device/split_norm.cuh"

namespace nybble::cuda {

/// Whole warps that share a token.
struct Team {
  int thread, threads;
};

/// One token of a matrix that has_whole_chunks(). It first goes through the second half of `norm`, if that
/// exists. All methods are called by whole warps.
template <DType kType>
class InputToken {
 public:
  template <int kCount>
  struct Loaded {
    Chunks<kCount, 4> values, weights;
  };

  NYBBLE_DEVICE InputToken(const Matrix& x, int token, const SplitNorm& norm)
      : row_(static_cast<const uint16_t*>(x.data) + token * x.stride),
        norm_(norm),
        cols_(static_cast<int>(x.cols)),
        token_(token) {}

  /// What write() begins with. It is apart so that other work can go on while it arrives.
  NYBBLE_DEVICE Loaded<2> first_half_run(Range cols, Team team) const {
    return load<2>(cols.begin + kHalfRun * team.thread, 8);
  }

  /// What the norm scales it by.
  NYBBLE_DEVICE float inverse_rms() const { return has_norm() ? inverse_rms_of(norm_, token_) : 1; }

  /// The finite_max() of this warp's part of all its channels.
  NYBBLE_DEVICE float warp_max(Team team, float inverse_rms) const {
    constexpr int kLoads = 5;
    uint32_t tops[4] = {};
#pragma unroll 1
    for (int col = 8 * team.thread; col < cols_; col += kLoads * 8 * team.threads) {
      const auto chunks = normalised(load<kLoads>(col, 8 * team.threads), inverse_rms);
#pragma unroll
      for (int i = 0; i < 4 * kLoads; ++i)
        tops[i % 4] = Two::finite_max(tops[i % 4], chunks.words[i / 4][i % 4]);
    }
    return warp_max(tops);
  }

  /// The same, given the first_half_run() of `cols`. That may spare loading them again.
  NYBBLE_DEVICE float warp_max(Range cols, Team team, const Loaded<2>& first, float inverse_rms) const {
    if (cols.begin != 0 || cols_ > kHalfRun * team.threads) return warp_max(team, inverse_rms);
    const auto chunks = normalised(first, inverse_rms);
    uint32_t tops[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) tops[i % 4] = Two::finite_max(tops[i % 4], chunks.words[i / 4][i % 4]);
    return warp_max(tops);
  }

  /// Writes `cols`, which are whole pieces, into the row that starts at `out`.
  NYBBLE_DEVICE void write(const InputQuantizer& q, Range cols, Team team, Loaded<2> next, float inverse_rms,
                           float scale, std::byte* out) const {
    const int block_lanes = has_block_scales(q.layout.mode) ? q.layout.block() / kHalfRun : 1;
#pragma unroll 1
    for (int col = cols.begin + kHalfRun * team.thread; col - kHalfRun * ptx::lane_index() < cols.end;
         col += kHalfRun * team.threads) {
      const auto chunks = normalised(next, inverse_rms);
      next = load<2>(col + kHalfRun * team.threads, 8);
      float values[kHalfRun];
#pragma unroll
      for (int i = 0; i < kHalfRun; ++i) values[i] = chunks.at(kType, i / 8, i % 8);
      float top = largest(chunks.words[0], chunks.words[1]);
      const bool is_tame = top < kLargestTame;
      if (!is_tame) top = finite_max(values, kHalfRun);
#pragma unroll 1
      for (int lanes = 1; lanes < block_lanes; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
      if (col < cols.end) q.write_half(out + 2 * col, values, top, scale, is_tame);
    }
  }

 private:
  using Two = Pair<kType>;

  NYBBLE_DEVICE bool has_norm() const { return kType == DType::bf16 && norm_.exists(); }

  template <int kCount>
  NYBBLE_DEVICE Loaded<kCount> load(int col, int step) const {
    const auto* weights = static_cast<const uint16_t*>(norm_.norm.weight.data);
    Loaded<kCount> loaded;
#pragma unroll
    for (int i = 0; i < kCount; ++i, col += step) {
      ptx::load_global_if(col < cols_, row_ + col, loaded.values.words[i]);
      ptx::load_global_if(col < cols_ && has_norm(), weights + col, loaded.weights.words[i]);
    }
    return loaded;
  }

  template <int kCount>
  NYBBLE_DEVICE Chunks<kCount, 4> normalised(const Loaded<kCount>& loaded, float scale) const {
    if (!has_norm()) return loaded.values;
    return Operands<kType, kCount, 4>(loaded.values)
        .result(ProducerKind::rms_norm, norm_.norm.style, loaded.weights, {scale});
  }

  /// The largest magnitude, or NaN if there is one.
  NYBBLE_DEVICE static float largest(const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    const uint32_t tops = Two::largest(Two::largest(Two::largest(a[0], b[0]), Two::largest(a[1], b[1])),
                                       Two::largest(Two::largest(a[2], b[2]), Two::largest(a[3], b[3])));
    return Two::to_floats(Two::largest(tops, tops >> 16)).x;
  }

  NYBBLE_DEVICE static float warp_max(const uint32_t (&tops)[4]) {
    return float_of(__reduce_max_sync(~0U, bits_of(largest(tops, tops))));
  }

  const uint16_t* row_;
  const SplitNorm& norm_;
  int cols_, token_;
};

}  // namespace nybble::cuda
