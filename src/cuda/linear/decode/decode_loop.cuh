// Decode's main loop, for dense layers and for experts.
//
// Weights are the 16-row operand of mma.m16n8k16 and tokens the 8-wide one. A CTA walks tiles of a few strips
// along k, a step at a time, through a ring of stages. One warp loads the weights, one the activations, and
// eight multiply. With 4 columns a step, the atoms of a stage belong to these warps:
//
//                 column 0  1  2  3
//       strip 0          0  1  2  3     slot 0     A warp keeps to one column, so it reads its activations
//       strip 1          4  5  6  7                once a step for all its slots. Warps w and w + 4 share a
//       strip 2          0  1  2  3     slot 1     scheduler, so an odd count of strips still loads the four
//       ...                                        schedulers evenly. Slot i of warp w is atom 8 i + w.
//
// A tile ends with its columns summed through shared memory, in a fixed order.
#pragma once

#include "cuda/device/atom.cuh"
#include "cuda/device/range.cuh"
#include "cuda/device/ring.cuh"
#include "cuda/plan/decode.h"

namespace nybble::cuda {

/// One row's sums for an octet of tokens.
struct RowSums {
  float4 quads[2];
};

/// Adds `count` partial sums of a row in order, with eight loads in flight: this is all latency.
NYBBLE_DEVICE RowSums add_up(uint32_t from, int pitch, int count) {
  RowSums total = {};
#pragma unroll 1
  for (; count > 0; count -= 4, from += 4 * pitch) {
    float4 parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = ptx::load_shared_if(i / 2 < count, from + i / 2 * pitch + i % 2 * 256);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float4& sum = total.quads[i % 2];
      sum = {sum.x + parts[i].x, sum.y + parts[i].y, sum.z + parts[i].z, sum.w + parts[i].w};
    }
  }
  return total;
}

constexpr int kColumnBytes = kAtomCols * 2;  // Of one token.

/// One multiplying warp's part. kOctets is the number of 8-token operands: 1 or 2. If kHolds, the
/// activations are not in the stages, but a HeldInput.
template <Format kFormat, DType kType, int kOctets, bool kHolds = false>
class DecodeLoop {
 public:
  using Sums =
      float[kDecodeSlots][kOctets][4];  // [slot][octet][2 r + i]: row g + 8 r, token 8 octet + 2 t + i.

  /// A stage has rows for this many `tokens`. The last one stands in for the rest, whose sums nobody stores.
  NYBBLE_DEVICE DecodeLoop(const DecodePlan& plan, int warp, int tokens, uint32_t held_origin = 0)
      : plan_(plan), warp_(warp), column_(warp & (plan.step_columns - 1)) {
    const int lane = ptx::lane_index(),
              x_offset = held_origin + plan.x_offset + ((warp & plan.step_columns) != 0 ? plan.second_x : 0);
    codes_ = ptx::pinned(warp * kAtomBytes + Operand::codes_offset(lane));
    scales_ = ptx::pinned(warp * kAtomBytes + Operand::scales_offset(lane));
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int token = min(8 * o + lane % 8, tokens - 1);
      x_[o] = ptx::pinned(x_offset + token * plan.x_pitch + column_ * kColumnBytes + lane / 8 * 16);
    }
  }

  NYBBLE_DEVICE int slots_for(int strips) const {
    return (strips * plan_.step_columns - warp_ + kDecodeWarps - 1) / kDecodeWarps;
  }

  /// Returns the tile's last stage, which it does not release. There is a loop for each count of slots: with
  /// two warps to a scheduler nothing hides a branch between atoms, and it cost a sixth of the speed.
  /// A stage is released as the next step begins, since the assembler would move that ahead of this one's
  /// work.
  template <int kSlots = kDecodeSlots>
  NYBBLE_DEVICE uint32_t multiply(Ring& ring, int columns_left, int slots, Sums& sums) const {
    if constexpr (kSlots > 0) {
      if (slots < kSlots) return multiply<kSlots - 1>(ring, columns_left, slots, sums);
    }
    uint32_t stage = 0, held = 0;
#pragma unroll 1
    while (column_ < columns_left) {
      Ring::release(stage, stage != 0);
      ring.wait_until_full();
      stage = ring.stage();
      uint32_t x[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        ptx::load_matrices(x[i / 2][i % 2], (kHolds ? held : stage) + x_[i / 2] + i % 2 * 64);
      held += plan_.step_columns * kColumnBytes;
      const char* codes = &ptx::shared<char>(stage + codes_);
      const char* scales = &ptx::shared<char>(stage + scales_);
      Operand atoms[kDecodeSlots];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        atoms[slot].load(codes + slot * kSlotBytes, scales + slot * kSlotBytes);
      }
      ring.advance();
      columns_left -= plan_.step_columns;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) multiply_atom(atoms[slot], x, sums[slot]);
    }
    if (columns_left > 0) {  // The last step is too short to reach this warp's column.
      Ring::release(stage, stage != 0);
      ring.wait_until_full();
      stage = ring.stage();
      ring.advance();
    }
    return stage;
  }

  /// A strip's sums for one octet take 512 bytes, as [2 quads of tokens][16 rows][4]. So each warp writes
  /// them over the atoms that it has just used, which costs no memory and no barrier before the write.
  NYBBLE_DEVICE void share(uint32_t stage, int slots, const Sums& sums, int octet) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t mine = stage + warp_ * kAtomBytes + lane % 4 / 2 * 256 + lane / 4 * 16 + lane % 2 * 8;
    octet == 0 ? __syncwarp() : ptx::sync_group<kDecodeWarps * 32>();
#pragma unroll
    for (int slot = 0; slot < kDecodeSlots; ++slot) {
      if (slot >= slots) break;
      const float (&s)[4] = sums[slot][octet];
      ptx::shared<float2>(mine + slot * kSlotBytes) = {s[0], s[1]};
      ptx::shared<float2>(mine + slot * kSlotBytes + 128) = {s[2], s[3]};
    }
    ptx::sync_group<kDecodeWarps * 32>();
  }

  /// Of this thread's row of a strip, after share().
  NYBBLE_DEVICE RowSums total(uint32_t stage, uint32_t strip) const {
    return add_up(stage + strip * plan_.step_columns * kAtomBytes + threadIdx.x % kAtomRows * 16, kAtomBytes,
                  plan_.step_columns);
  }

  /// The same for one of the octet's pairs of tokens.
  NYBBLE_DEVICE float2 pair_total(uint32_t stage, uint32_t strip, uint32_t pair) const {
    const uint32_t first = stage + strip * plan_.step_columns * kAtomBytes + threadIdx.x % kAtomRows * 16 +
                           pair / 2 * 256 + pair % 2 * 8;
    float2 sum = {};
#pragma unroll
    for (int column = 0; column < kDecodeWarps; ++column) {
      const float2 part = ptx::load_pair_if(column < plan_.step_columns, first + column * kAtomBytes);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
  }

  /// The same for one token.
  NYBBLE_DEVICE float total_of(uint32_t stage, uint32_t strip, int token) const {
    const uint32_t first = stage + strip * plan_.step_columns * kAtomBytes + threadIdx.x % kAtomRows * 16 +
                           token / 4 * 256 + token % 4 * 4;
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kDecodeWarps; ++column)
      sum += column < plan_.step_columns ? ptx::shared<float>(first + column * kAtomBytes) : 0;
    return sum;
  }

 private:
  using Operand = Atom<kFormat, kType>;

  static constexpr int kAtomBytes = atom_bytes(kFormat);
  static constexpr int kSlotBytes = kDecodeWarps * kAtomBytes;

  NYBBLE_DEVICE static void multiply_atom(const Operand& atom, const uint32_t (&x)[kOctets][2][4],
                                          float (&sums)[kOctets][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[2][4];
      atom.expand(half, a);
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        float unscaled[4] = {};
        float (&target)[4] = Operand::kLateScale ? unscaled : sums[o];
        ptx::mma<kType>(target, a[0], x[o][half][0], x[o][half][1]);
        ptx::mma<kType>(target, a[1], x[o][half][2], x[o][half][3]);
        if constexpr (Operand::kLateScale) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[o][i] = fmaf(unscaled[i], atom.late_scale(half, i / 2), sums[o][i]);
          }
        }
      }
    }
  }

  const DecodePlan& plan_;
  int warp_, column_;
  int codes_, scales_, x_[kOctets];  // Where in a stage this lane reads.
};

}  // namespace nybble::cuda
