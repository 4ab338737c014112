#include "checkpoint/files/interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>

#include "support/fail.h"

namespace nybble {
namespace {

std::atomic<int> pending_signal = 0;
std::mutex guards_mutex;
int live_guards = 0;

void note_signal(int number) { pending_signal = number; }

void swap_handlers(void (*from)(int), void (*to)(int)) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != from) continue;
    action.sa_handler = to, action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

}  // namespace

InterruptGuard::InterruptGuard() {
  const std::lock_guard lock(guards_mutex);
  if (live_guards++ == 0) swap_handlers(SIG_DFL, note_signal);
}

InterruptGuard::~InterruptGuard() {
  const std::lock_guard lock(guards_mutex);
  if (--live_guards > 0) return;
  swap_handlers(note_signal, SIG_DFL);
  if (const int number = pending_signal.exchange(0); number != 0) std::raise(number);
}

void throw_if_interrupted() {
  if (const int number = pending_signal; number != 0) fail("interrupted by signal {}", number);
}

}  // namespace nybble
