// Rounds an input to the wide form between two decode launches, if it is too large for them to hold.
//
// A CTA takes a slice of one token at a time. It measures all that its scale spans, also where that is other
// tokens, so there is one launch and nothing to clear.
#include "cuda/device/rounding.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kSlice = kThreads * kHalfRun;

struct Params {
  StepRounding job;
  int slices;
};

/// This warp's part of the tokens that share a scale: all, or the pairs of one expert.
template <DType kType>
NYBBLE_DEVICE float shared_max(const StepRounding& job, int expert) {
  const auto& [q, experts, norm] = job;
  float top = 0;
  for (int first = 0, found = 0; first < q.layout.tokens; first += 32) {
    const int row = first + ptx::lane_index();
    const bool shares = row < q.layout.tokens && (!experts.is_routed() || experts.ids.expert(row) == expert);
    for (uint32_t members = __ballot_sync(~0U, shares); members != 0; members &= members - 1) {
      if (found++ % kWarps != ptx::warp_index()) continue;
      const InputToken<kType> member(q.x, (first + __ffs(members) - 1) / experts.repeats, norm);
      top = fmaxf(top, member.warp_max(Team{ptx::lane_index(), 32}, member.inverse_rms()));
    }
  }
  return top;
}

template <DType kType>
NYBBLE_DEVICE void round_slice(const StepRounding& job, int token, int first, float* slots) {
  const ExpertScales& experts = job.experts;
  InputQuantizer q = job.quantizer;
  q.x.dtype = kType, q.layout.form = InputForm::wide, q.layout.dtype = kType;
  const Team team{static_cast<int>(threadIdx.x), kThreads};
  const Range cols{first, min(first + kSlice, static_cast<int>(padded_channels(q.x.cols)))};
  const InputToken<kType> input(q.x, token / experts.repeats, job.norm);
  wait_for_input();
  const auto loaded = input.first_half_run(cols, team);
  const int expert = experts.is_routed() ? experts.ids.expert(token) : 0;
  if (expert < 0) return;
  q.stored_scale = experts.of(expert, q.stored_scale);
  const float inverse_rms = input.inverse_rms();
  float top = 0;
  if (q.measures_tokens() || q.measures_input()) {
    top =
        q.measures_input() ? shared_max<kType>(job, expert) : input.warp_max(cols, team, loaded, inverse_rms);
    top = float_of(__reduce_max_sync(~0U, bits_of(of_every_warp(slots, top))));
  }
  const float scale = q.scale_for(top);
  input.write(q, cols, team, loaded, inverse_rms, scale, q.out + q.layout.element(token, 0));
  if (first == 0 && team.thread == 0) store(q.out + q.layout.token_scales(), token, scale);
}

template <DType kType>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) round_slices(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto& [job, slices] = params;
  const int items = static_cast<int>(job.quantizer.layout.tokens) * slices;
  release_next_kernel();
  if (blockIdx.x >= items) return keep_place();
#pragma unroll 1
  for (int item = static_cast<int>(blockIdx.x); item < items; item += static_cast<int>(gridDim.x)) {
    __syncthreads();
    round_slice<kType>(job, item / slices, item % slices * kSlice, reinterpret_cast<float*>(shared));
  }
}

}  // namespace

void round_in_step(const StepRounding& job, const Device& device) {
  const InputLayout& layout = job.quantizer.layout;
  void (*const kernel)(Params) =
      layout.dtype == DType::f16 ? round_slices<DType::f16> : round_slices<DType::bf16>;
  const Gpu& card = gpu(device.cuda_index);
  const Params params{job, static_cast<int>(ceil_div(layout.cols, kSlice))};
  const auto ctas = static_cast<int>(std::min<int64_t>(layout.tokens * params.slices, card.sms));
  launch(reinterpret_cast<const void*>(kernel), between_decodes({ctas, kThreads, 32 * sizeof(float)}, card),
         &params, device);
}

}  // namespace nybble::cuda
