// Rounds an input to the wide form between two decode launches.
//
// A CTA takes a slice of one token at a time. It measures all that its scale spans, also where that is other
// tokens, so there is one launch and nothing to clear.
#include "cuda/device/rounding.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

struct Params {
  StepRounding job;
  int slices, slice_cols;
};

/// This warp's part of the tokens that share a scale: all, or the pairs of one expert.
template <DType kType, bool kNormed>
NYBBLE_DEVICE float shared_max(const StepRounding& job, int expert) {
  const auto& [q, experts, norm] = job;
  float top = 0;
  for (int first = 0, found = 0; first < q.layout.tokens; first += 32) {
    const int row = first + ptx::lane_index();
    const bool shares = row < q.layout.tokens && (!experts.is_routed() || experts.ids.expert(row) == expert);
    for (uint32_t members = __ballot_sync(~0U, shares); members != 0; members &= members - 1) {
      if (found++ % kWarps != ptx::warp_index()) continue;
      const InputToken<kType, kNormed> member(q.x, (first + __ffs(members) - 1) / experts.repeats, &norm);
      top = fmaxf(top, member.template measure<(kNormed ? 5 : 10)>({ptx::lane_index(), 32}).warp_max);
    }
  }
  return top;
}

NYBBLE_DEVICE float max_of_warps(float* slots, float top) {
  return float_of(__reduce_max_sync(~0U, bits_of(of_every_warp(slots, top))));
}

/// kShares says that the scale is measured over several tokens, or is an expert's.
template <DType kType, Activations kMode, bool kNormed, bool kShares>
NYBBLE_DEVICE void round_slice(const StepRounding& job, int token, Range cols, float* slots) {
  const ExpertScales& experts = job.experts;
  InputQuantizer q = job.quantizer;
  q.x.dtype = kType, q.layout.form = InputForm::wide, q.layout.mode = kMode, q.layout.dtype = kType;
  const Team team{static_cast<int>(threadIdx.x), kThreads};
  const InputToken<kType, kNormed> input(q.x, kShares ? token / experts.repeats : token, &job.norm);
  const auto first = input.template first_chunks<1>(cols, team);
  float inverse_rms = 1, scale = has_tensor_scale(kMode) ? q.stored_scale : 1;
  if constexpr (kMode == Activations::fp8) {
    const TokenMeasures measures = input.template measure<(kNormed ? 2 : 5)>(team);
    inverse_rms = measures.inverse_rms, scale = q.scale_for(max_of_warps(slots, measures.warp_max));
  } else {
    inverse_rms = input.inverse_rms();
  }
  if constexpr (kShares) {
    const int expert = experts.is_routed() ? experts.ids.expert(token) : 0;
    if (expert < 0) return;
    q.stored_scale = experts.of(expert, q.stored_scale);
    scale =
        q.scale_for(q.measures_input() ? max_of_warps(slots, shared_max<kType, kNormed>(job, expert)) : 0);
  }
  input.write(q, cols, team, first, inverse_rms, scale, q.out + q.layout.element(token, 0));
  if (cols.begin == 0 && team.thread == 0)
    reinterpret_cast<float*>(q.out + q.layout.token_scales())[token] = scale;
}

template <DType kType, Activations kMode, bool kNormed, bool kShares>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) round_slices(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto& [job, slices, slice_cols] = params;
  const int items = static_cast<int>(job.quantizer.layout.tokens) * slices;
  release_next_kernel();
  if (blockIdx.x >= items) return keep_place();
#pragma unroll 1
  for (int item = static_cast<int>(blockIdx.x); item < items; item += static_cast<int>(gridDim.x)) {
    __syncthreads();
    const int first = item % slices * slice_cols;
    const Range cols{first, min(first + slice_cols, static_cast<int>(padded_channels(job.quantizer.x.cols)))};
    round_slice<kType, kMode, kNormed, kShares>(job, item / slices, cols, reinterpret_cast<float*>(shared));
  }
}

using RoundingKernel = void (*)(Params);

template <Activations kMode, bool kShares = false>
RoundingKernel kernel_of(const StepRounding& job) {
  if constexpr (has_tensor_scale(kMode) && !kShares) {
    if (job.experts.is_routed() || job.quantizer.measures_input()) return kernel_of<kMode, true>(job);
  }
  if (job.quantizer.layout.dtype == DType::f16) return round_slices<DType::f16, kMode, false, kShares>;
  return job.norm.exists() ? round_slices<DType::bf16, kMode, true, kShares>
                           : round_slices<DType::bf16, kMode, false, kShares>;
}

}  // namespace

void round_in_step(const StepRounding& job, const Device& device) {
  const InputLayout& layout = job.quantizer.layout;
  const Gpu& card = gpu(device.cuda_index);
  const int64_t most_slices = std::max<int64_t>(card.sms / layout.tokens, 1);
  const int64_t slice_cols = round_up(ceil_div(layout.cols, most_slices), kThreads * kInputChunk);
  const Params params{job, static_cast<int>(ceil_div(layout.cols, slice_cols)), static_cast<int>(slice_cols)};
  const auto ctas = static_cast<int>(std::min<int64_t>(layout.tokens * params.slices, card.sms));
  const RoundingKernel kernel =
      with_mode(layout.mode, [&](auto mode) { return kernel_of<decltype(mode)::value>(job); });
  launch(reinterpret_cast<const void*>(kernel), between_decodes({ctas, kThreads, 32 * sizeof(float)}, card),
         &params, device);
}

}  // namespace nybble::cuda
