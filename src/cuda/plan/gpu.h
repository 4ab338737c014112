// What kernels are chosen by. Plain data, so that tests can describe a GPU that is not there.
#pragma once

#include <string>

namespace nybble::cuda {

struct Gpu {
  std::string name;
  int compute = 0;  // 90 for sm_90.
  int sms = 0;
  int shared_limit = 0;  // Bytes that one CTA may have.

  bool is_hopper() const { return compute == 90; }
  bool is_blackwell() const { return compute >= 100; }
};

}  // namespace nybble::cuda
