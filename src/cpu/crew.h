// Threads that take tasks as they come, and that nobody waits for unless they hold one.
//
// A step of a model has hundreds of short loops. As OpenMP loops, each would end at a barrier, and on a busy
// machine most barriers wait for a thread that has lost its core. A crew is one OpenMP region for all of
// them, so its threads are still those that PyTorch uses.
#pragma once

#include <cstdint>
#include <functional>

namespace nybble::cpu {

/// Runs `work` on this thread, with the others at hand for share_out(). Within another crew it only calls it.
void with_crew(const std::function<void()>& work);

using Tasks = std::function<void(int64_t first, int64_t end)>;

/// Returns when all of [0, count) are done. `work` is roughly their multiply-adds: a small job stays here.
/// A task must not share out work itself. Its exception is thrown here.
void share_out(int64_t count, int64_t work, const Tasks& tasks);

/// Below this many multiply-adds, other threads cost more than they save.
constexpr int64_t kSharedWork = 1 << 16;

}  // namespace nybble::cpu
