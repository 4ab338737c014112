// Results that go from one CTA to another of the same launch, with no flag: the collector polls the data.
// A collector waits only for CTAs with a lower index, and empties each mailbox for the next launch.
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

}  // namespace nybble::cuda
