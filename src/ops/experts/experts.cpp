// The experts operation: validate, choose, launch.
#include "ops/experts/experts.h"

#include <cmath>

#include "backend/grouped.h"
#include "ops/experts/in_turn.h"
#include "ops/input.h"
#include "ops/validate.h"

namespace nybble {
namespace {

// Kernels count the strips of all groups in 32 bits, and address a row of their input in 36.
constexpr int64_t kMaxExpertWidth = 1 << 20, kMaxPairElements = int64_t{1} << 34, kMaxPairs = 1 << 26;

void check_stack(const char* what, const ExpertStack& stack, const ExpertsArgs& args, int64_t rows,
                 int64_t cols) {
  const WeightShape& shape = stack.weight.shape;
  naming(what, [&] {
    check_shape(shape);
    if (shape.rows != rows || shape.cols != cols || greater(rows, cols) > kMaxExpertWidth) {
      fail("expected experts of {} x {}, and at most {} either way; found {} x {}", rows, cols,
           kMaxExpertWidth, shape.rows, shape.cols);
    }
    if (args.activations.mode == Activations::w8a8 && shape.format != Format::nvfp4) {
      fail("activations w8a8 expect a weight in nvfp4, found {}", name(shape.format));
    }
    check_pointer("the packed weights", stack.weight.data, 16);
    if (is_given(stack.bias)) check_matrix("the bias", stack.bias, args.experts, rows, stack.bias.dtype);
  });
}

void check_routing(const ExpertsArgs& args) {
  const auto& [ids, id_bytes, weights, first_expert] = args.routing;
  if (weights.cols < 1 || weights.cols > kMaxTopK) {
    fail("expected 1 to {} choices for each token, found {}", kMaxTopK, weights.cols);
  }
  check_matrix("the routing weights", weights, args.x.rows, weights.cols, weights.dtype);
  if (id_bytes != 4 && id_bytes != 8) fail("expected ids of 4 or 8 bytes, found {}", id_bytes);
  if (first_expert < 0 || first_expert > kMaxDimension) {
    fail("expected a first expert of 0 to {}, found {}", kMaxDimension, first_expert);
  }
  if (args.x.rows > 0) check_pointer("the ids", ids, id_bytes);
  const int64_t width = std::max({args.x.stride, args.down.weight.shape.cols, int64_t{kInputPiece}});
  if (const int64_t most = std::min(kMaxPairs, kMaxPairElements / width) / weights.cols; args.x.rows > most) {
    fail("expected at most {} tokens in a call on these experts, found {}", most, args.x.rows);
  }
}

}  // namespace

void check_experts(const ExpertsArgs& args) {
  const Matrix& x = args.x;
  if (args.experts < 1 || args.experts > kMostExperts)
    fail("expected 1 to {} experts, found {}", kMostExperts, args.experts);
  const auto [format, inner, hidden] = (args.has_gate() ? args.gate : args.up).weight.shape;
  if (args.has_gate()) check_stack("gate", args.gate, args, inner, hidden);
  check_stack("up", args.up, args, inner, hidden);
  check_stack("down", args.down, args, hidden, inner);
  if (args.up.weight.shape.format != format) {
    fail("expected gate and up in one format, found {} and {}", name(format),
         name(args.up.weight.shape.format));
  }
  check_input(x, args.device);
  check_matrix("the input", x, x.rows, hidden, x.dtype);
  check_matrix("the output", args.y, x.rows, hidden, x.dtype);
  check_routing(args);
  const auto [function, alpha, limit, shift] = args.gating;
  if (function > GateFunction::relu2 || !std::isfinite(alpha) || !(limit > 0) || !std::isfinite(shift)) {
    fail(
        "expected a known gating with a finite alpha, a positive limit and a finite shift; found {}, {}, {} "
        "and {}",
        static_cast<int>(function), alpha, limit, shift);
  }
  if (args.has_gate() ? function == GateFunction::relu2 : std::isfinite(limit) || shift != 0)
    fail("expected relu2 only without a gate, and a limit or a shift only with one");
  check_activation_options(args.activations, args.device);
  if (args.input_scales != nullptr) {
    if (!has_tensor_scale(args.activations.mode))
      fail("expected input scales for nvfp4 or fp8_tensor only, found them for {}",
           name(args.activations.mode));
    check_pointer("the input scales", args.input_scales, sizeof(float));
  }
  if (args.batch_invariant) {
    ActivationOptions options = args.activations;
    if (args.input_scales != nullptr) options.scale = 1;
    check_batch_invariant(options);
  }
}

void run_experts_in(const ExpertsArgs& args, Arena arena) {
  check_experts(args);
  const Routing& routing = args.routing;
  const PairIds ids{routing.ids, routing.first_expert, static_cast<int>(args.experts),
                    static_cast<int>(args.x.rows * routing.weights.cols), routing.id_bytes == 8};
  if (!backend_of(args.device).run_experts(args, ids, arena)) run_experts_in_turn(args, ids, arena);
}

size_t workspace_bytes(const ExpertsArgs& args) {
  return Arena::measure([&](Arena arena) { run_experts_in(args, arena); });
}

void run_experts(const ExpertsArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [&](Arena arena) { run_experts_in(args, arena); });
}

}  // namespace nybble
