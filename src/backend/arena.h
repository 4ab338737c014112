// Workspace for operations of several launches. Each is written once and run twice: first to measure, when it
// checks and takes everything but launches nothing, and then in earnest. So its size cannot disagree with it.
#pragma once

#include <span>

#include <utility>
#include "formats/elements.h"
#include "support/fail.h"

namespace nybble {

constexpr size_t kWorkspaceAlignment = 256;

/// A copy gives back what it took when it goes out of scope.
class Arena {
 public:
  /// The bytes that work(arena) needs, at any alignment.
  template <class Work>
  static size_t measure(const Work& work) {
    uintptr_t peak = kNowhere;
    work(Arena(kNowhere, &peak));
    return peak == kNowhere ? 0 : peak - kNowhere + kWorkspaceAlignment;
  }

  template <class Work>
  static void run(std::span<std::byte> workspace, const Work& work) {
    work(in(workspace, measure(work)));
  }

  /// For work that has been measured at so many bytes.
  static Arena in(std::span<std::byte> workspace, size_t bytes = 0) {
    if (workspace.size() < bytes) fail("expected a workspace of {} bytes, found {}", bytes, workspace.size());
    return {round_up(reinterpret_cast<uintptr_t>(workspace.data()), kWorkspaceAlignment), nullptr};
  }

  bool is_live() const { return peak_ == nullptr; }

  std::byte* take(size_t bytes) {
    const uintptr_t start = std::exchange(next_, next_ + round_up(bytes, kWorkspaceAlignment));
    if (peak_ != nullptr) *peak_ = greater(*peak_, next_);
    return reinterpret_cast<std::byte*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Every row is aligned.
  MutableMatrix matrix(DType dtype, int64_t rows, int64_t cols) {
    const int64_t stride = round_up(cols, 8);
    return {take(rows * stride * size_of(dtype)), dtype, rows, cols, stride};
  }

 private:
  static constexpr uintptr_t kNowhere = uintptr_t{1} << 62;  // No caller's memory is here.

  Arena(uintptr_t next, uintptr_t* peak) : next_(next), peak_(peak) {}

  uintptr_t next_;
  uintptr_t* peak_;
};

}  // namespace nybble
