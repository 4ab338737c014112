// Writing into a folder that holds other things, so that no interruption leaves a mixture of old and new.
//
// New files are made in a hidden scratch folder. To put them in place, that folder takes the name
// `.nybble-commit`, which only one writer can have. The old files are moved into it, the new ones out of it,
// and it takes its own name again. So as long as that name exists nothing has been deleted, and every move
// can be undone.
//
// A writer holds a lock on its scratch folder. One without a lock has lost its process.
#pragma once

#include <functional>
#include <vector>

#include "checkpoint/files/files.h"
#include "checkpoint/files/interrupts.h"

namespace nybble {

constexpr const char* kCommitFolder = ".nybble-commit";

class ScratchFolder {
 public:
  /// It lies in `destination` if that exists, and otherwise beside it. Those that killed processes left there
  /// are removed.
  explicit ScratchFolder(const fs::path& destination);
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  /// Where the new files go.
  fs::path files() const { return path_ / "new"; }

  /// Takes the new files' names, and returns those of the files that they replace. It may throw to refuse.
  using Replaced = std::function<std::vector<fs::path>(const std::vector<fs::path>& incoming)>;

  /// Moves the files to the destination. The one named `last` leaves first and arrives last, so that other
  /// programs, which do not load a checkpoint without it, never load a mixture.
  void commit(const Replaced& replaced, const fs::path& last) const;

 private:
  InterruptGuard guard_;
  fs::path destination_, path_;
  int lock_ = -1;
};

bool is_scratch(const fs::path& name);

/// Waits for a commit that is running in the folder, and undoes one whose process has died.
void settle(const fs::path& folder);

}  // namespace nybble
