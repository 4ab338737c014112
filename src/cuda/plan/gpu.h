// What kernels are chosen by. Plain data, so that tests can describe a GPU that is not there.
#pragma once

#include <array>
#include <string>

#include "nybble/fused.h"

namespace nybble::cuda {

struct Gpu {
  std::string name;
  int compute = 0;  // 90 for sm_90.
  int sms = 0;
  int shared_limit = 0;                      // Bytes that one CTA may have.
  bool (*has_blas)() = [] { return true; };  // Finding out loads cuBLASLt, so it is asked late.

  bool is_hopper() const { return compute == 90; }
  bool is_blackwell() const { return compute >= 100; }
};

/// The one that is there, queried once. Throws if there is no such GPU or it is older than sm_80.
const Gpu& gpu(int index);

/// The rows of a launch's second and third parts, if it has them. The problem's shape is that of the first.
using MoreRows = std::array<int64_t, kMostParts - 1>;

}  // namespace nybble::cuda
