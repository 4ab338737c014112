// The CPU driver: lays the activations out, deals strips to threads, and finishes their sums.
#include <algorithm>

#include "cpu/operations.h"

namespace nybble::cpu {
namespace {

// Below this many multiply-adds, waking other threads costs more than they save.
constexpr int64_t kThreadedWork = 1 << 16;

class Driver {
 public:
  Driver(const Product& args, const Loops& loops, float* workspace)
      : args_(args), loops_(loops), layout_(args.weight.shape), x_(workspace) {}

  void run() const {
    const bool few = args_.x.rows <= loops_.max_dot_tokens && !args_.batch_invariant;
    const auto work = [&] { few ? by_dots() : by_blocks(); };
    const WeightShape& shape = args_.weight.shape;
    if (shape.rows * shape.cols < kThreadedWork / args_.x.rows) return work();
#pragma omp parallel
    work();
  }

 private:
  const char* strip(int64_t index) const {
    return static_cast<const char*>(args_.weight.data) + layout_.atom(index, 0);
  }

  /// One atom column of one token, with zeros past the end of either.
  void lay_out(void (*write)(const Column&, float*), int64_t token, int64_t column, float* out) const {
    const Matrix& x = args_.x;
    const int64_t col = column * kAtomCols;
    Column values{};
    if (token < x.rows) read_floats(x, token, col, std::min<int64_t>(kAtomCols, x.cols - col), values);
    write(values, out);
  }

  void by_dots() const {
    const int64_t tokens = args_.x.rows, columns = layout_.columns;
#pragma omp for
    for (int64_t i = 0; i < tokens * columns; ++i) {
      lay_out(loops_.lay_out_for_dot, i / columns, i % columns, x_ + i * loops_.dot_floats);
    }
#pragma omp for schedule(guided) nowait
    for (int64_t s = 0; s < layout_.strips; ++s) {
      for (int64_t token = 0; token < tokens; ++token) {
        float sums[kAtomRows];
        loops_.dot(strip(s), columns, x_ + token * columns * loops_.dot_floats, sums);
        finish(token, s * kAtomRows, kAtomRows, sums);
      }
    }
  }

  void by_blocks() const {
    const int64_t width = loops_.tile_tokens, columns = layout_.columns;
    // Even shares, so that the last does not pay a whole expansion for a few tokens.
    const int64_t share = round_up(ceil_div(args_.x.rows, ceil_div(args_.x.rows, kBlockTokens)), width);
    for (int64_t first = 0; first < args_.x.rows; first += share) {
      const int64_t tokens = std::min(share, args_.x.rows - first), tiles = ceil_div(tokens, width);
#pragma omp for
      for (int64_t i = 0; i < tiles * columns; ++i) {
        for (int64_t lane = 0; lane < width; ++lane) {
          lay_out(loops_.lay_out_for_block, first + i / columns * width + lane, i % columns,
                  x_ + i * loops_.block_floats * width + lane);
        }
      }
#pragma omp for schedule(dynamic)
      for (int64_t s = 0; s < layout_.strips; s += kBlockStrips) {
        alignas(64) float sums[kBlockTokens][kBlockRows];
        const auto count = static_cast<int>(std::min<int64_t>(kBlockStrips, layout_.strips - s));
        loops_.block(strip(s), count, columns, x_, static_cast<int>(tiles), sums[0]);
        for (int64_t token = 0; token < tokens; ++token) {
          finish(first + token, s * kAtomRows, kBlockRows, sums[token]);
        }
      }
    }
  }

  void finish(int64_t token, int64_t first_row, int64_t max_rows, const float* sums) const {
    const int64_t rows = std::min(max_rows, args_.y.cols - first_row);
    const float* factors = row_factors(args_.weight) + first_row;
    float values[kBlockRows] = {};
    if (args_.bias.data != nullptr) read_floats(args_.bias, 0, first_row, rows, values);
    const float scale = args_.token_scales != nullptr ? args_.token_scales[token] : 1;
    for (int64_t i = 0; i < rows; ++i) values[i] += sums[i] * scale * factors[i];
    write_floats(args_.y, token, first_row, rows, values);
  }

  const Product& args_;
  Loops loops_;
  PackedLayout layout_;
  float* x_;
};

}  // namespace

size_t workspace_bytes(const LinearArgs& args) {
  const int64_t tokens = std::min<int64_t>(round_up(args.x.rows, kMaxTileTokens), kBlockTokens);
  return PackedLayout(args.weight.shape).columns * tokens * kAtomCols * sizeof(float);
}

void linear(const Product& args, const CpuKernel& kernel, float* workspace) {
  const Format format = args.weight.shape.format;
  const bool is_rounded = args.token_scales != nullptr;
  const bool in_integers = is_fp4(format) && is_rounded && args.activations.mode == Activations::int8;
  Driver(args, kernel.loops(format, in_integers), workspace).run();
}

}  // namespace nybble::cpu
