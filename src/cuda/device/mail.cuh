// Results that go from one CTA to another of the same launch, with no flag: the collector polls the data.
// A lone collector waits only for CTAs with a lower index, and empties each mailbox for the next launch. Mail
// to all CTAs takes turns between two boxes: see TurnOfMail.
#pragma once

#include "cuda/device/chain.cuh"

namespace nybble::cuda {

constexpr uint32_t kNoMail = 0xFFFFFFFF;  // A NaN that no arithmetic makes.

NYBBLE_DEVICE float4 no_mail() {
  return {float_of(kNoMail), float_of(kNoMail), float_of(kNoMail), float_of(kNoMail)};
}

/// It is kNoMail until all four have come.
NYBBLE_DEVICE uint32_t highest_bits(float4 mail) {
  return max(max(bits_of(mail.x), bits_of(mail.y)), max(bits_of(mail.z), bits_of(mail.w)));
}

/// For 16-bit values, each of which is half of kNoMail until it has come.
NYBBLE_DEVICE bool has_all_halves(uint4 mail) {
  const uint32_t highest = __vmaxu2(__vmaxu2(mail.x, mail.y), __vmaxu2(mail.z, mail.w));
  return max(highest >> 16, highest & 0xFFFF) != (kNoMail & 0xFFFF);
}

/// Called by one warp of each CTA.
NYBBLE_DEVICE void empty_other_box(const TurnOfMail& mail) {
  wait_for_input();
  auto* const box = static_cast<float4*>(mail.other);
  for (uint32_t i = 32 * blockIdx.x + ptx::lane_index(); i < TurnOfMail::kBytes / 16; i += 32 * gridDim.x)
    box[i] = no_mail();
}

}  // namespace nybble::cuda
