#include "cpu/crew.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>

namespace nybble::cpu {
namespace {

/// It spins for some microseconds, and then offers its core to whoever else can use it.
class Patience {
 public:
  void wait() {
    if (++spins_ > kSpins) return std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  static constexpr int64_t kSpins = 4096;
  int64_t spins_ = 0;
};

class Crew {
 public:
  void lead(int64_t count, const Tasks& tasks) {
    tasks_ = &tasks, count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count, std::memory_order_release);
    while (take_some()) {
    }
    for (Patience patience; unfinished_.load(std::memory_order_acquire) > 0;) patience.wait();
    if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void help() {
    for (Patience patience; !is_dismissed_.load(std::memory_order_relaxed);) {
      if (take_some()) patience = {};
      patience.wait();
    }
  }

  void dismiss() { is_dismissed_.store(true, std::memory_order_relaxed); }

 private:
  /// Shares shrink towards the end. The job is read only after a claim, and cannot end while that is open, so
  /// a thread that has slept through several jobs still gets a share of the current one.
  bool take_some() {
    int64_t left = unclaimed_.load(std::memory_order_relaxed), share = 0;
    do {
      if (left == 0) return false;
      share = std::max<int64_t>(left / parts_, 1);
    } while (!unclaimed_.compare_exchange_weak(left, left - share, std::memory_order_acquire));
    try {
      (*tasks_)(count_ - left, count_ - left + share);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
    unfinished_.fetch_sub(share, std::memory_order_release);
    return true;
  }

  const int64_t parts_ = 2 * int64_t{omp_get_max_threads()};
  const Tasks* tasks_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0, unfinished_ = 0;
  std::atomic<bool> is_dismissed_ = false, has_failed_ = false;
  std::exception_ptr error_;
};

thread_local Crew* own_crew = nullptr;

}  // namespace

void with_crew(const std::function<void()>& work) {
  if (own_crew != nullptr) return work();
  Crew crew;
  std::exception_ptr error;
#pragma omp parallel
  if (omp_get_thread_num() == 0) {
    own_crew = &crew;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    own_crew = nullptr;
    crew.dismiss();
  } else {
    crew.help();
  }
  if (error) std::rethrow_exception(error);
}

void share_out(int64_t count, int64_t work, const Tasks& tasks) {
  if (count <= 1 || work < kSharedWork) return tasks(0, count);
  with_crew([&] { own_crew->lead(count, tasks); });
}

}  // namespace nybble::cpu
