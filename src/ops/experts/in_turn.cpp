#include "ops/experts/in_turn.h"

#include <cmath>
#include <vector>

#include "formats/slices.h"
#include "ops/buffer.h"
#include "ops/passes.h"

namespace nybble {
namespace {

struct Scratch {
  Buffer buffer;
  MutableMatrix matrix;

  Scratch(DType dtype, int64_t rows, int64_t cols)
      : buffer(rows * cols * size_of(dtype), Device::cpu()), matrix{buffer.data(), dtype, rows, cols} {}
};

/// `projection` is 0 for those that take x, and 1 for down.
Scratch project(const ExpertsArgs& args, const ExpertStack& stack, int expert, int projection,
                const Matrix& x) {
  Scratch y(x.dtype, x.rows, stack.weight.shape.rows);
  LinearArgs call{.weight = weight_of(stack, expert),
                  .x = x,
                  .y = y.matrix,
                  .kernel = args.kernel,
                  .batch_invariant = args.batch_invariant};
  if (stack.bias.data != nullptr) call.bias = row_slice(stack.bias, expert, 1);
  if (args.x.rows > args.activations.exact_tokens) {
    const float* stored =
        args.input_scales != nullptr ? args.input_scales + projection * args.experts : nullptr;
    call.activations = {args.activations.mode,
                        ExpertScales{.stored = stored}.of(expert, args.activations.scale)};
  }
  linear(call, Buffer(plan_linear(call).workspace_bytes, Device::cpu()).span());
  return y;
}

void mix(const Mixture& m) {
  constexpr int64_t kPiece = 512;
  const int64_t top_k = m.weights.cols;
#pragma omp parallel for collapse(2) if (m.outputs.rows * m.outputs.cols > 1 << 15)
  for (int64_t token = 0; token < m.y.rows; ++token) {
    for (int64_t col = 0; col < m.y.cols; col += kPiece) {
      const int64_t count = std::min(kPiece, m.y.cols - col);
      float sums[kPiece] = {}, values[kPiece], weight = 0;
      for (int64_t choice = 0; choice < top_k; ++choice) {
        if (m.ids.expert(token * top_k + choice) < 0) continue;
        read_floats(m.weights, token, choice, 1, &weight);
        read_floats(m.outputs, token * top_k + choice, col, count, values);
        for (int64_t i = 0; i < count; ++i) sums[i] += values[i] * weight;
      }
      write_floats(m.y, token, col, count, sums);
    }
  }
}

}  // namespace

void run_experts_in_turn(const ExpertsArgs& args, const PairIds& ids, Arena arena) {
  const MutableMatrix outputs = arena.matrix(args.x.dtype, ids.pairs, args.x.cols);
  backend_of(args.device)
      .choose_kernel({.device = args.device, .kernel = args.kernel});  // It refuses a wrong one.
  if (!arena.is_live()) return;
  const Mixture mixture{ids, args.routing.weights, outputs, args.y};
  std::vector<std::vector<int>> pairs_of(ids.experts);
  for (int pair = 0; pair < ids.pairs; ++pair) {
    if (const int expert = ids.expert(pair); expert >= 0) pairs_of[expert].push_back(pair);
  }
  const size_t row_bytes = args.x.cols * size_of(args.x.dtype);
  for (int expert = 0; expert < ids.experts; ++expert) {
    const std::vector<int>& pairs = pairs_of[expert];
    if (pairs.empty()) continue;
    const Scratch x(args.x.dtype, std::ssize(pairs), args.x.cols);
    for (int64_t i = 0; i < x.matrix.rows; ++i) {
      memcpy(element_address(x.matrix, i, 0), element_address(args.x, pairs[i] / mixture.weights.cols, 0),
             row_bytes);
    }
    const Scratch inner = project(args, args.has_gate() ? args.gate : args.up, expert, 0, x.matrix);
    const Scratch up =
        args.has_gate() ? project(args, args.up, expert, 0, x.matrix) : Scratch(x.matrix.dtype, 0, 0);
    run_pass(GatingPass{args.gating, inner.matrix, up.matrix}, x.matrix.rows, inner.matrix.cols,
             Device::cpu());
    const Scratch y = project(args, args.down, expert, 1, inner.matrix);
    for (int64_t i = 0; i < x.matrix.rows; ++i)
      memcpy(element_address(outputs, pairs[i], 0), element_address(y.matrix, i, 0), row_bytes);
  }
  mix(mixture);
}

}  // namespace nybble
