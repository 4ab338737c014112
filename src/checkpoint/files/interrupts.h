// Ctrl-C, SIGTERM and SIGHUP while there is something to clean up.
#pragma once

namespace nybble {

/// While one lives, such a signal does not end the process at once. Writing throws instead, so that the stack
/// unwinds, and the last guard raises the signal again. Signals that the program handles or ignores are left
/// to it.
class InterruptGuard {
 public:
  InterruptGuard();
  ~InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
};

void throw_if_interrupted();

}  // namespace nybble
