#include "cuda/produce/prologue.h"

#include <algorithm>
#include <optional>

#include "cuda/produce/launch.h"
#include "support/fail.h"

namespace nybble::cuda {
namespace {

/// Empty if the kernel that keeps a token in one CTA will do.
std::optional<GroupPlan> group_plan(const Prologue& job, const Device& device) {
  bool needed = job.count > 1 || job.x.cols > kMaxTokenCols || !job.is_aligned();
  for (const Target& target : std::span(job.targets, job.count)) needed |= target.transform.data != nullptr;
  return needed ? std::optional(plan_groups(job, gpu(device.cuda_index))) : std::nullopt;
}

/// Each target's CTAs would repeat the norm. With many tokens that costs more than a launch of its own.
bool normalises_apart(const Prologue& job) {
  return job.producer.kind == ProducerKind::rms_norm && job.count > 1 && job.x.rows >= 1024 &&
         !job.batch_invariant;
}

bool only_rounds_in_step(const Prologue& job) {
  const Target& target = job.targets[0];
  return job.count == 1 && job.producer.kind == ProducerKind::none && job.plain.data == nullptr &&
         target.transform.data == nullptr && target.values.data == nullptr && target.is_quantized() &&
         rounds_in_step(target.quantizer);
}

void launch_prologue(Prologue job, const std::optional<GroupPlan>& plan, const Device& device) {
  if (plan && plan->in_step) return produce_in_step(job, *plan, device);
  if (plan) return job.count = std::max(job.count, 1), produce_by_group(job, *plan, device);
  if (job.count == 1 && !job.targets[0].is_quantized()) job.count = 0;
  produce_by_token(job, device);
}

/// The wide form can be rounded where it lies, which halves what passes through L2. Empty for the others.
MutableMatrix in_place(const InputQuantizer& quantizer) {
  const auto& [form, mode, dtype, tokens, cols] = quantizer.layout;
  if (form != InputForm::wide) return {};
  return {quantizer.out, dtype, tokens, cols, padded_channels(cols)};
}

}  // namespace

void run_prologue(const Backend& backend, Prologue job, Arena arena, const Device& device) {
  if (only_rounds_in_step(job)) {
    if (arena.is_live()) round_in_step({job.targets[0].quantizer, {}, job.norm}, device);
    return;
  }
  if (job.norm.exists()) fail("expected a split norm only before a lone quantiser");
  if (normalises_apart(job)) {
    const MutableMatrix plain =
        job.plain.data != nullptr ? job.plain : arena.matrix(job.x.dtype, job.x.rows, job.x.cols);
    const Prologue norm{job.x, job.producer, plain};
    if (arena.is_live()) launch_prologue(norm, group_plan(norm, device), device);
    job.x = plain, job.producer = {}, job.plain = {};
  }
  const std::optional<GroupPlan> plan = group_plan(job, device);
  std::vector<std::pair<InputQuantizer, bool>> later;
  for (Target& target : std::span(job.targets, job.count)) {
    InputQuantizer& quantizer = target.quantizer;
    if (!target.is_quantized()) continue;
    const bool in_step = job.is_aligned() && rounds_in_step(quantizer);
    if (arena.is_live() && !in_step) backend.clear_for(quantizer, device);
    if (!quantizer.measures_input() && (!plan || plan->spans_token || !quantizer.measures_tokens())) continue;
    MutableMatrix& values = job.values_of(target);
    if (!plan && !in_step) {  // The only target, which waits for the maximum of all tokens.
      job.maximum = quantizer.input_max(), quantizer.is_measured = true;
      if (values.data == nullptr) values = in_place(quantizer);
    }
    if (values.data == nullptr) values = arena.matrix(job.x.dtype, job.x.rows, job.x.cols);
    quantizer.x = values;
    later.emplace_back(std::exchange(quantizer, {}), in_step);
  }
  if (!arena.is_live()) return;
  launch_prologue(job, plan, device);
  for (const auto& [quantizer, in_step] : later)
    in_step ? round_in_step({quantizer}, device) : quantize_input(quantizer, device);
}

}  // namespace nybble::cuda
