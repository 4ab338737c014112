// A thread's share of a 16-bit matrix, as a few chunks of consecutive channels.
#pragma once

#include "cuda/device/chain.cuh"

namespace nybble::cuda {

/// Where a thread's chunks are: each is one step on from the last.
struct Walk {
  int64_t row;
  int col;
  int row_step, col_step;
};

template <int kCount, int kWords>
struct Chunks {
  using Vector = std::conditional_t<kWords == 4, uint4, uint2>;

  alignas(Vector) uint32_t words[kCount][kWords];

  /// Zeros outside the matrix, and if it is empty. kAligned says that all its chunks are, and are whole.
  template <bool kAligned = true>
  NYBBLE_DEVICE static Chunks load(const Matrix& m, Walk walk) {
    Chunks chunks = {};
    if (kCount > 4 && m.data == nullptr) return chunks;  // Cheaper than that many addresses.
    const auto* data = static_cast<const uint16_t*>(m.data);
    if constexpr (kAligned) {
      visit(m, walk, [&](int i, int64_t at, int count) {
        if (count > 0)
          reinterpret_cast<Vector&>(chunks.words[i]) = *reinterpret_cast<const Vector*>(data + at);
      });
    } else {
      visit(m, walk, [&](int i, int64_t at, int count) {
#pragma unroll
        for (int e = 0; e < 2 * kWords; ++e) {
          if (e < count) chunks.words[i][e / 2] |= uint32_t{data[at + e]} << e % 2 * 16;
        }
      });
    }
    return chunks;
  }

  template <bool kAligned = true>
  NYBBLE_DEVICE void store(const MutableMatrix& m, Walk walk) const {
    if (m.data == nullptr) return;
    auto* data = static_cast<uint16_t*>(m.data);
    if constexpr (kAligned) {
      visit(m, walk, [&](int i, int64_t at, int count) {
        if (count > 0) *reinterpret_cast<Vector*>(data + at) = reinterpret_cast<const Vector&>(words[i]);
      });
    } else {
      visit(m, walk, [&](int i, int64_t at, int count) {
#pragma unroll
        for (int e = 0; e < 2 * kWords; ++e) {
          if (e < count) data[at + e] = static_cast<uint16_t>(words[i][e / 2] >> e % 2 * 16);
        }
      });
    }
  }

  NYBBLE_DEVICE float at(DType dtype, int chunk, int element) const {
    return decode_half(dtype, words[chunk][element / 2], element % 2);
  }

  NYBBLE_DEVICE float squares(DType dtype) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount * 2 * kWords; ++i) {
      const float value = at(dtype, i / (2 * kWords), i % (2 * kWords));
      sums[i % 2] = fmaf(value, value, sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  /// Rounds value(chunk, element).
  template <class Value>
  NYBBLE_DEVICE static Chunks of(DType dtype, Value value) {
    Chunks chunks;
#pragma unroll
    for (int i = 0; i < kCount * kWords; ++i) {
      const int chunk = i / kWords, element = i % kWords * 2;
      chunks.words[chunk][i % kWords] = encode_pair(dtype, value(chunk, element), value(chunk, element + 1));
    }
    return chunks;
  }

 private:
  /// Calls work(chunk, index in the matrix, elements left in its row).
  template <class AnyMatrix, class Work>
  NYBBLE_DEVICE static void visit(const AnyMatrix& m, Walk walk, Work work) {
    const auto rows = static_cast<int>(m.rows - walk.row), cols = static_cast<int>(m.cols) - walk.col;
    int64_t at = walk.row * m.stride + walk.col;
#pragma unroll
    for (int i = 0; i < kCount; ++i, at += walk.row_step * m.stride + walk.col_step) {
      work(i, at, i * walk.row_step < rows ? cols - i * walk.col_step : 0);
    }
  }
};

/// The quantiser's view of 32 consecutive channels.
NYBBLE_DEVICE void to_run(const Chunks<4, 4>& chunks, DType dtype, InputRun& values) {
#pragma unroll
  for (int i = 0; i < kInputRun; ++i) values[i] = chunks.at(dtype, i / 8, i % 8);
}

}  // namespace nybble::cuda
