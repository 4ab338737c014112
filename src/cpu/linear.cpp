// The CPU driver: lays the activations out, deals strips to threads, and finishes their sums.
#include <algorithm>

#include "cpu/int8.h"
#include "cpu/operations.h"
#include "cpu/wide.h"

namespace nybble::cpu {
namespace {

/// For parts that have one input.
class Driver {
 public:
  Driver(Products parts, const Loops& loops, float* workspace)
      : parts_(parts),
        input_(parts[0].x),
        loops_(loops),
        columns_(ceil_div(input_.cols, kAtomCols)),
        x_(workspace) {
    for (const Product& part : parts) work_ += part.y.cols * input_.cols;
  }

  void run() const {
    const bool few = input_.rows <= kFewCpuTokens && !parts_[0].batch_invariant;
    const auto work = [&] { few ? by_dots() : by_blocks(); };
    work_ < kSharedWork / input_.rows ? work() : with_crew(work);
  }

 private:
  const char* strip(const Product& part, int64_t index) const {
    return static_cast<const char*>(part.weight.data) + PackedLayout(part.weight.shape).atom(index, 0);
  }

  /// Calls task(part, strip) for every `step` strips of each part.
  template <class Task>
  void for_each_strip(int64_t step, int64_t tokens, const Task& task) const {
    const auto tasks_of = [step](const Product& part) { return ceil_div(part.y.cols, step * kAtomRows); };
    int64_t count = 0;
    for (const Product& part : parts_) count += tasks_of(part);
    for_each_wide(count, tokens * work_, [&](int64_t index) {
      const Product* part = parts_.data();
      for (; index >= tasks_of(*part); ++part) index -= tasks_of(*part);
      task(*part, index * step);
    });
  }

  /// One atom column of one token, with zeros past the end of either.
  void lay_out(void (*write)(const Column&, float*), int64_t token, int64_t column, float* out) const {
    const int64_t col = column * kAtomCols;
    const int64_t count = token < input_.rows ? std::min<int64_t>(kAtomCols, input_.cols - col) : 0;
    Column values;
    read_floats(input_, token, col, count, values);
    std::fill(values + count, values + kAtomCols, 0);
    if (parts_[0].rounds_x) round_to_int8(values, input_.dtype);
    write(values, out);
  }

  void by_dots() const {
    const int64_t tokens = input_.rows;
    for_each_wide(tokens * columns_, 16 * tokens * input_.cols, [&](int64_t i) {
      lay_out(loops_.dots.lay_out, i % tokens, i / tokens, x_ + i * loops_.dots.floats);
    });
    for_each_strip(1, tokens, [&](const Product& part, int64_t s) {
      float sums[kFewCpuTokens][kAtomRows];
      loops_.dots.multiply(strip(part, s), columns_, x_, static_cast<int>(tokens), sums[0]);
      for (int64_t token = 0; token < tokens; ++token) finish(part, token, s * kAtomRows, sums[token]);
    });
  }

  void by_blocks() const {
    const BlockLoop& loop = loops_.blocks;
    const int64_t width = loop.tile_tokens;
    // Even shares, so that the last does not pay a whole expansion for a few tokens.
    const int64_t share = round_up(ceil_div(input_.rows, ceil_div(input_.rows, kBlockTokens)), width);
    for (int64_t first = 0; first < input_.rows; first += share) {
      const int64_t tokens = std::min(share, input_.rows - first), tiles = ceil_div(tokens, width);
      for_each_wide(tiles * columns_, 16 * tokens * input_.cols, [&](int64_t i) {
        const int64_t token = first + i / columns_ * width, column = i % columns_;
        for (int64_t lane = 0; lane < width; ++lane)
          lay_out(loop.lay_out, token + lane, column, x_ + i * loop.floats * width + lane * loop.token_pitch);
      });
      for_each_strip(kBlockStrips, tokens, [&](const Product& part, int64_t s) {
        alignas(64) float sums[kBlockTokens][kBlockRows];
        const auto count =
            static_cast<int>(std::min<int64_t>(kBlockStrips, ceil_div(part.y.cols, kAtomRows) - s));
        loop.multiply(strip(part, s), count, columns_, x_, static_cast<int>(tiles), sums[0]);
        for (int64_t token = 0; token < tokens; ++token)
          finish(part, first + token, s * kAtomRows, sums[token]);
      });
    }
  }

  template <int kRows>
  static void finish(const Product& part, int64_t token, int64_t first_row, const float (&sums)[kRows]) {
    const int64_t rows = std::min<int64_t>(kRows, part.y.cols - first_row);
    const float* factors = row_factors(part.weight) + first_row;
    const float scale = part.token_scales != nullptr ? part.token_scales[token] : 1;
    float values[kRows];
    for (int64_t i = 0; i < rows; ++i) values[i] = sums[i] * scale * factors[i];
    if (part.bias.data != nullptr) {
      float biases[kRows];
      read_floats(part.bias, 0, first_row, rows, biases);
      for (int64_t i = 0; i < rows; ++i) values[i] += biases[i];
    }
    write_floats(part.y, token, first_row, rows, values);
  }

  Products parts_;
  Matrix input_;
  Loops loops_;
  int64_t columns_, work_ = 0;  // Multiply-adds for a token.
  float* x_;
};

Operands operands_of(const Product& part) {
  // AMX takes whatever lies under 2^-126 for zero. This leaves half of that range to the input.
  constexpr int kWidestBf16Spread = 48;
  const Format format = part.weight.shape.format;
  const bool is_int8 =
      (part.rounds_x || part.token_scales != nullptr) && part.activations.mode == Activations::int8;
  return {format, is_int8 && is_fp4(format),
          (is_int8 || part.x.dtype == DType::bf16) && part.weight.scale_spread <= kWidestBf16Spread};
}

}  // namespace

size_t workspace_bytes(const LinearArgs& args) {
  const int64_t for_dots = std::min<int64_t>(args.x.rows, kFewCpuTokens) * kMaxDotFloats;
  const int64_t for_blocks = std::min<int64_t>(args.x.rows + kMaxTileTokens, kBlockTokens) * kAtomCols;
  return PackedLayout(args.weight.shape).columns * std::max(for_dots, for_blocks) * sizeof(float);
}

void linear(Products parts, const CpuKernel& kernel, float* workspace) {
  while (!parts.empty()) {
    const Operands operands = operands_of(parts[0]);
    const auto differs = [&](const Product& part) {
      return part.x.data != parts[0].x.data || operands_of(part) != operands;
    };
    const size_t count = std::ranges::find_if(parts, differs) - parts.begin();
    Driver(parts.first(count), kernel.loops(operands), workspace).run();
    parts = parts.subspan(count);
  }
}

}  // namespace nybble::cpu
