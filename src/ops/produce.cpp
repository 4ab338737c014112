#include "ops/produce.h"

#include <algorithm>

#include "ops/buffer.h"
#include "ops/input.h"
#include "ops/validate.h"
#include "quant/pack_transform.h"

namespace nybble {
namespace {

void check_and_run(const ProduceArgs& args, Arena arena) {
  const Matrix& x = args.x;
  const auto [mode, scale, exact_tokens] = args.activations;
  check_input(x, args.device);
  check_producer(args.producer, x);
  check_transform("a transform", args.transform, x.cols);
  check_activation_options(args.activations, args.device);
  if (args.batch_invariant) check_batch_invariant({mode, scale});  // A producer applies no threshold.
  if (mode == Activations::automatic || is_given(args.y))
    check_matrix("the output", args.y, x.rows, x.cols, x.dtype);
  check_apart("the output", args.y, x, args.producer);
  if (x.rows == 0) return;

  Prologue job{.x = x, .producer = args.producer, .batch_invariant = args.batch_invariant};
  Target& target = job.targets[0];
  target.transform = args.transform;
  job.values_of(target) = args.y;
  if (mode != Activations::automatic) {
    check_pointer("the quantised input", args.quantized, backend_of(args.device).input_alignment());
    target.quantizer = {
        x,
        {backend_of(args.device).shared_form(mode, args.device), mode, x.dtype, x.rows, x.cols},
        scale,
        static_cast<std::byte*>(args.quantized)};
  }
  job.count = args.transform.data != nullptr || target.is_quantized();
  backend_of(args.device).run_prologue(job, arena, args.device);
}

}  // namespace

void check_norm(const char* what, const Norm& norm, int64_t cols, DType dtype) {
  check_matrix(what, norm.weight, 1, cols, dtype);
  if (!(norm.epsilon >= 0) || std::isinf(norm.epsilon) || norm.style > NormStyle::gemma) {
    fail("expected a known style and an epsilon of 0 or more beside {}, found {} and {}", what,
         static_cast<int>(norm.style), norm.epsilon);
  }
}

void check_producer(const Producer& producer, const Matrix& x) {
  using enum ProducerKind;
  const auto& [kind, other, norm, sum] = producer;
  const bool has_norm = kind == rms_norm || kind == gated_norm;
  if (kind > gelu_product) fail("expected a kind of producer, found {}", static_cast<int>(kind));
  if ((kind == none && is_given(other)) || (!has_norm && is_given(norm.weight)) ||
      (kind != rms_norm && is_given(sum))) {
    fail("expected only the operands that this kind of producer uses, found more");
  }
  if (kind == gated_norm && x.cols % kGatedNormChannels != 0) {
    fail("a gated norm expects a multiple of {} channels, found {}", kGatedNormChannels, x.cols);
  }
  check_matrix("the input", x, x.rows, x.cols, x.dtype);
  if (is_given(other) || (kind != none && kind != rms_norm))
    check_matrix("the second input", other, x.rows, x.cols, x.dtype);
  if (has_norm)
    check_norm("the norm's weight", norm, kind == gated_norm ? kGatedNormChannels : x.cols, x.dtype);
  if (is_given(sum)) check_matrix("the sum", sum, x.rows, x.cols, x.dtype);
  check_apart("the sum", sum, x, {kind, other});
}

void check_transform(const char* what, const Transform& transform, int64_t cols) {
  if (transform == Transform{}) return;
  if (transform.cols != cols) fail("expected {} of {} channels, found {}", what, cols, transform.cols);
  check_pointer(what, transform.data, 16);
}

void check_apart(const char* what, const Matrix& output, const Matrix& x, const Producer& producer) {
  if (overlap(output, x) || overlap(output, producer.other) || overlap(output, producer.sum)) {
    fail("expected {} in memory of its own, found that it overlaps another operand", what);
  }
}

size_t workspace_bytes(const ProduceArgs& args) {
  return Arena::measure([&](Arena arena) { check_and_run(args, arena); });
}

QuantizedInput produce(const ProduceArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [&](Arena arena) { check_and_run(args, arena); });
  if (args.activations.mode == Activations::automatic) return {};
  return {args.activations.mode, args.activations.scale, args.x.dtype, args.x.rows,
          args.x.cols,           args.quantized};
}

size_t transform_bytes(const TransformSpec& spec) { return TransformLayout(describe(spec)).bytes(); }

Transform pack_transform(const TransformSpec& spec, void* buffer, const Device& device) {
  check_pointer("the packed transform", buffer, 16);
  const std::vector<std::byte> bytes = packed_bytes(spec);
  copy_bytes(buffer, bytes.data(), bytes.size(), device);
  Transform transform = describe(spec);
  transform.data = buffer;
  return transform;
}

}  // namespace nybble
