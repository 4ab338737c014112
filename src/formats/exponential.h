// e^x for CPUs. Unlike std::exp it is inlined and has no branch, so loops over it vectorise.
#pragma once

#include "formats/portable.h"

namespace nybble {

/// Within two units of the last place. It gives 0 in place of a subnormal, and keeps NaN and Inf.
NYBBLE_HD float exponential(float x) {
  constexpr float kLeast = -87.3F, kMost = 89, kRounder = 0x1.8p23F;
  const float bounded = x < kLeast ? kLeast : x > kMost ? kMost : x;
  const float shifted = bounded * 1.44269504F + kRounder, n = shifted - kRounder;
  const float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts; the first is exact.
  float series = 1.F / 5040;
  series = series * r + 1.F / 720, series = series * r + 1.F / 120, series = series * r + 1.F / 24;
  series = series * r + 1.F / 6, series = series * r + 0.5F, series = series * (r * r) + r + 1;
  // 2^n in two factors, since n may be 128.
  const auto exponent = static_cast<int32_t>(bits_of(shifted) - bits_of(kRounder));
  return x < kLeast ? 0 : series * pow2(exponent >> 1) * pow2(exponent - (exponent >> 1));
}

}  // namespace nybble
