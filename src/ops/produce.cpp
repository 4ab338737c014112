#include "ops/produce.h"

#include <algorithm>

#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/input.h"
#include "ops/validate.h"
#include "quant/pack_transform.h"

namespace nybble {
namespace {

/// Empty if the kernel that keeps a token in one CTA will do.
std::optional<cuda::GroupPlan> group_plan(const Production& job, const Device& device) {
  bool needed = job.count > 1 || job.x.cols > cuda::kMostTokenCols || !job.is_aligned();
  for (const Target& target : std::span(job.targets, job.count)) {
    needed |= target.transform.data != nullptr;
  }
  if constexpr (cuda::kBuilt) {
    if (needed && device.is_cuda()) return plan_groups(job, cuda::gpu(device.cuda_index));
  }
  return {};
}

/// Each target's CTAs would repeat the norm. With many tokens that costs more than a launch of its own.
bool normalises_apart(const Production& job) {
  return job.producer.kind == ProducerKind::rms_norm && job.count > 1 && job.x.rows >= 1024 &&
         !job.batch_invariant;
}

void launch(Production job, const std::optional<cuda::GroupPlan>& plan, const Device& device) {
  if constexpr (cuda::kBuilt) {
    if (plan && plan->in_step) return cuda::produce_in_step(job, *plan, device);
    if (plan) return job.count = std::max(job.count, 1), cuda::produce_by_group(job, *plan, device);
    if (device.is_cuda()) {
      if (job.count == 1 && !job.targets[0].is_quantized()) job.count = 0;
      return cuda::produce_by_token(job, device);
    }
  }
  cpu::produce(job);
}

/// The wide form can be rounded where it lies, which halves what passes through L2. Empty for the others.
MutableMatrix in_place(const InputQuantizer& quantizer) {
  const auto& [form, mode, dtype, tokens, cols] = quantizer.layout;
  if (form != InputForm::wide) return {};
  return {quantizer.out, dtype, tokens, cols, padded_channels(cols)};
}

void run(const ProduceArgs& args, Arena arena) {
  const Matrix& x = args.x;
  const auto [mode, scale, exact_tokens] = args.activations;
  require_usable(args.device);
  check_input(x, args.device);
  check_producer(args.producer, x);
  check_transform("a transform", args.transform, x.cols);
  check_activation_options(args.activations, args.device);
  if (args.batch_invariant) check_batch_invariant({mode, scale});  // A producer applies no threshold.
  if (mode == Activations::automatic || is_given(args.y))
    check_matrix("the output", args.y, x.rows, x.cols, x.dtype);
  check_apart("the output", args.y, x, args.producer);
  if (x.rows == 0) return;

  Production job{.x = x, .producer = args.producer, .batch_invariant = args.batch_invariant};
  Target& target = job.targets[0];
  target.transform = args.transform;
  (args.transform.data != nullptr ? target.values : job.plain) = args.y;
  if (mode != Activations::automatic) {
    check_pointer("the quantised input", args.quantized, args.device.is_cuda() ? 256 : 16);
    target.quantizer = {x,
                        {shared_form(mode, args.device), mode, x.dtype, x.rows, x.cols},
                        scale,
                        static_cast<std::byte*>(args.quantized)};
  }
  job.count = args.transform.data != nullptr || target.is_quantized();
  run_production(job, arena, args.device);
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
  if (kind > gated_norm) fail("expected a kind of producer, found {}", static_cast<int>(kind));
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

void run_production(Production job, Arena arena, const Device& device) {
  if (device.is_cuda() && normalises_apart(job)) {
    const MutableMatrix plain =
        is_given(job.plain) ? job.plain : arena.matrix(job.x.dtype, job.x.rows, job.x.cols);
    const Production norm{job.x, job.producer, plain};
    if (arena.is_live()) launch(norm, group_plan(norm, device), device);
    job.x = plain, job.producer = {}, job.plain = {};
  }
  const std::optional<cuda::GroupPlan> plan = group_plan(job, device);
  std::vector<InputQuantizer> later;
  for (Target& target : std::span(job.targets, job.count)) {
    InputQuantizer& quantizer = target.quantizer;
    if (!target.is_quantized()) continue;
    if (arena.is_live()) clear_for(quantizer, device);
    if (device.is_cuda() && !quantizer.measures_input() &&
        (!plan || plan->spans_token || !quantizer.measures_tokens())) {
      continue;
    }
    MutableMatrix& values = target.transform.data != nullptr ? target.values : job.plain;
    if (device.is_cuda() && !plan) {  // The only target, which waits for the maximum of all tokens.
      job.maximum = quantizer.input_max(), quantizer.is_measured = true;
      if (values.data == nullptr) values = in_place(quantizer);
    }
    if (values.data == nullptr) values = arena.matrix(job.x.dtype, job.x.rows, job.x.cols);
    quantizer.x = values;
    later.push_back(std::exchange(quantizer, {}));
  }
  if (!arena.is_live()) return;
  launch(job, plan, device);
  for (const InputQuantizer& quantizer : later) run_quantizer(quantizer, device);
}

size_t workspace_bytes(const ProduceArgs& args) {
  return Arena::measure([&](Arena arena) { run(args, arena); });
}

QuantizedInput produce(const ProduceArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [&](Arena arena) { run(args, arena); });
  if (args.activations.mode == Activations::automatic) return {};
  return {args.activations.mode, args.activations.scale, args.x.dtype, args.x.rows,
          args.x.cols,           args.quantized};
}

size_t transform_bytes(const TransformSpec& spec) { return TransformLayout(describe(spec)).bytes(); }

Transform pack_transform(const TransformSpec& spec, void* buffer, const Device& device) {
  require_usable(device);
  check_pointer("the packed transform", buffer, 16);
  const std::vector<std::byte> bytes = packed_bytes(spec);
  copy_bytes(buffer, bytes.data(), bytes.size(), device);
  Transform transform = describe(spec);
  transform.data = buffer;
  return transform;
}

}  // namespace nybble
