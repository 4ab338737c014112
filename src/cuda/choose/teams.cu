// A TeamJob, with a CTA for each row.
#include "cuda/choose/launch.h"
#include "cuda/device/chain.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kTeamThreads = 1024;

class CtaTeam {
 public:
  using Slots = uint64_t[2][32];  // Reductions take them in turn, so that each needs one barrier.

  NYBBLE_DEVICE explicit CtaTeam(Slots& slots) : slots_(slots) {}

  NYBBLE_DEVICE static int rank() { return static_cast<int>(threadIdx.x); }
  NYBBLE_DEVICE static int size() { return kTeamThreads; }
  NYBBLE_DEVICE static void sync() { __syncthreads(); }
  NYBBLE_DEVICE static int take(int& counter) { return atomicAdd(&counter, 1); }

  template <class T>
  NYBBLE_DEVICE T max(T value) {
    return warp_max(of_each_warp(warp_max(value)));
  }

  template <class T>
  NYBBLE_DEVICE T sum(T value) {
    return warp_sum(of_each_warp(warp_sum(value)));
  }

 private:
  NYBBLE_DEVICE static uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0U, value); }
  NYBBLE_DEVICE static uint32_t warp_sum(uint32_t value) { return __reduce_add_sync(~0U, value); }

  NYBBLE_DEVICE static uint64_t warp_max(uint64_t value) {
    const uint32_t high = warp_max(static_cast<uint32_t>(value >> 32));
    return uint64_t{high} << 32 | warp_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  }

  NYBBLE_DEVICE static uint64_t warp_sum(uint64_t value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
    return value;
  }

  template <class T>
  NYBBLE_DEVICE T of_each_warp(T value) {
    turn_ ^= 1;
    if (ptx::lane_index() == 0) slots_[turn_][threadIdx.x / 32] = value;
    __syncthreads();
    return static_cast<T>(slots_[turn_][ptx::lane_index()]);
  }

  Slots& slots_;
  int turn_ = 0;
};

template <class Job>
__global__ void __launch_bounds__(kTeamThreads, 1) by_team(const __grid_constant__ Job job) {
  __shared__ CtaTeam::Slots slots;         // NOLINT(bugprone-dynamic-static-initializers)
  __shared__ typename Job::Memory memory;  // NOLINT(bugprone-dynamic-static-initializers)
  CtaTeam team(slots);
  release_next_kernel();
  wait_for_input();
  job(static_cast<int>(blockIdx.x), team, memory);
}

}  // namespace

void run_teams(const TeamJob& job, const Device& device) {
  const Launch shape{
      .blocks = job.rows, .threads = kTeamThreads, .overlap = gpu(device.cuda_index).is_hopper()};
  std::visit(
      [&]<class Job>(const Job& own) {
        void (*const kernel)(Job) = by_team<Job>;
        launch(reinterpret_cast<const void*>(kernel), shape, &own, device);
      },
      job.job);
}

}  // namespace nybble::cuda
