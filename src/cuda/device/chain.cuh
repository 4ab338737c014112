// For the short kernels between two products. On GPUs before Hopper these do nothing.
#pragma once

#include "backend/prologue.h"
#include "cuda/device/ptx.cuh"

namespace nybble::cuda {

#if __CUDA_ARCH__ >= 900
constexpr bool kChains = true;
#else
constexpr bool kChains = false;
#endif

/// For a CTA of eight warps. A decode CTA has three warps of 96 registers on some schedulers. With more than
/// this, our two do not fit beside them; then SMs take two CTAs of one launch and none of the next, which
/// doubles the time of every product.
constexpr int kMaxRegistersBetweenDecodes = 112;

/// Called by one warp.
NYBBLE_DEVICE void prefetch_range(const void* data, int64_t bytes) {
  if constexpr (kChains) {
    constexpr int64_t kPiece = 8192;
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int64_t at = 0; at < bytes; at += kPiece) {
      ptx::prefetch_bulk(static_cast<const char*>(data) + at, lesser(kPiece, bytes - at));
    }
  }
}

/// Call this before any load. If the next launch comes after spare CTAs have ended, some SMs get two of its
/// CTAs.
NYBBLE_DEVICE void release_next_kernel() {
  if constexpr (kChains) ptx::launch_dependents();
}

NYBBLE_DEVICE void wait_for_input() {
  if constexpr (kChains) ptx::wait_for_previous_kernel();
}

/// All that a spare CTA does. If it left at once, its SM could take two CTAs of the next launch.
NYBBLE_DEVICE void keep_place() {
  constexpr int kClocks = 1500;  // Less than the others work.
  wait_for_input();
  if constexpr (kChains) {
    for (const int64_t start = clock64(); clock64() - start < kClocks;) __nanosleep(100);
  }
}

/// Over each kLanes neighbouring lanes, all of which get the result.
template <int kLanes>
NYBBLE_DEVICE float lane_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// Of this lane's value and those of the lanes below it.
NYBBLE_DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0U, value, distance);
    if (ptx::lane_index() >= distance) value += other;
  }
  return value;
}

template <int kLanes>
NYBBLE_DEVICE float lane_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// Gives each lane one warp's value, or zero. `slots` has 32 floats, for this use alone.
NYBBLE_DEVICE float of_every_warp(float* slots, float value) {
  if (ptx::lane_index() == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  return ptx::lane_index() < blockDim.x / 32 ? slots[ptx::lane_index()] : 0;
}

}  // namespace nybble::cuda
