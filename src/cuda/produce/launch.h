// The launchers of prologues and of the input's quantiser.
#pragma once

#include "backend/grouped.h"
#include "backend/join.h"
#include "cuda/plan/decode.h"
#include "cuda/plan/groups.h"

namespace nybble::cuda {

/// The maximum must be zero, if it is measured, and so must the padding of native block scales.
void quantize_input(const InputQuantizer& quantizer, const Device& device,
                    const ExpertScales* experts = nullptr);

/// The same for few tokens in the wide form, or for experts that take a decode kernel. The input must
/// have whole chunks, and nothing need be zero.
struct StepRounding {
  InputQuantizer quantizer;
  ExpertScales experts;
  SplitNorm norm;
};

inline bool rounds_in_step(const InputQuantizer& q) {
  return q.layout.form == InputForm::wide && q.layout.tokens <= kDecodeTokens && has_whole_chunks(q.x);
}

void round_in_step(const StepRounding& job, const Device& device);

inline bool widens_in_step(const WidenInputPass& pass) {
  return pass.from.form == InputForm::e4m3 && pass.to.tokens <= kDecodeTokens;
}

void widen_in_step(const WidenInputPass& pass, const Device& device);

/// Of the two kernels that take a GroupPlan.
struct GroupParams {
  Prologue job;
  GroupPlan plan;
  TransformLayout layouts[kMostParts];

  GroupParams(const Prologue& production, const GroupPlan& group_plan) : job(production), plan(group_plan) {
    for (int i = 0; i < job.count; ++i) layouts[i] = TransformLayout(job.targets[i].transform);
  }
};

/// For at most one target, with no transform, and aligned rows of up to kMaxTokenCols channels.
void produce_by_token(const Prologue& job, const Device& device);
void produce_by_group(const Prologue& job, const GroupPlan& plan, const Device& device);
void produce_in_step(const Prologue& job, const GroupPlan& plan, const Device& device);

void join(const Join& job, const Device& device);

}  // namespace nybble::cuda
