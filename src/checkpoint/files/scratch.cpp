#include "checkpoint/files/scratch.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "checkpoint/files/json.h"
#include "support/fail.h"

namespace nybble {
namespace {

constexpr std::string_view kPartial = ".nybble-partial-";
constexpr const char* kJournal = "journal.json";

fs::path unused_name() { return formatted("{}{:08x}", kPartial, std::random_device()()); }

/// The locked descriptor, or -1 if the folder has gone or, without `wait`, is in use. Where the file system
/// has no locks, a waiting caller goes ahead.
int lock_folder(const fs::path& path, bool wait) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0 && wait && errno != ENOENT) fail_system("open", path);
  if (descriptor < 0) return -1;
  int status = 0;
  do {
    status = flock(descriptor, wait ? LOCK_EX : LOCK_EX | LOCK_NB);
  } while (status != 0 && errno == EINTR);
  struct stat held{}, named{};
  const bool is_same =
      fstat(descriptor, &held) == 0 && lstat(path.c_str(), &named) == 0 && held.st_ino == named.st_ino;
  if (is_same && (status == 0 || wait)) return descriptor;
  close(descriptor);
  return -1;
}

void remove_abandoned(const fs::path& folder) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const int lock = is_scratch(entry.path().filename()) ? lock_folder(entry, false) : -1;
    if (lock < 0) continue;
    fs::remove_all(entry, ignored);
    close(lock);
  }
}

/// Relative to `folder`.
std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> names;
  if (!fs::is_directory(fs::symlink_status(folder))) return names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!fs::is_directory(entry.symlink_status())) names.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

void rename_or_fail(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0)
    fail_system(formatted("move it to {}", to.string()).c_str(), from);
}

/// Tells a file from one that somebody has put in its place since.
std::string stamp_of(const fs::path& file) {
  return formatted("{} {}", fs::file_size(file), fs::last_write_time(file).time_since_epoch().count());
}

/// What the user had made private stays so.
void inherit_permissions(const fs::path& old_folder, const fs::path& new_folder,
                         const std::vector<fs::path>& names, const fs::path& otherwise_like) {
  std::error_code ignored;  // Not every file system has permissions.
  for (const fs::path& name : names) {
    const fs::file_status old =
        fs::status(old_folder / (is_present(old_folder / name) ? name : otherwise_like), ignored);
    if (fs::is_regular_file(old))
      fs::permissions(new_folder / name, ~old.permissions() & (fs::perms::group_all | fs::perms::others_all),
                      fs::perm_options::remove, ignored);
  }
}

/// The moves of a commit in `folder`.
class Commit {
 public:
  explicit Commit(fs::path folder) : folder_(std::move(folder)) {}

  void retire(const fs::path& name) const { move(name, old_ / name); }
  void install(const fs::path& name) const { move(new_ / name, name); }

  /// It can itself be interrupted, and run again.
  void undo() const {
    const Json journal = read_json_object(folder_ / kCommitFolder / kJournal);
    const Json& stamps = object_in(journal, "stamps");
    const std::vector<std::string> installed = texts_in(journal, "order");
    for (auto name = installed.rbegin(); name != installed.rend(); ++name) {
      if (!stays_inside(*name)) fail("expected files in the folder, found '{}' in the journal", *name);
      if (is_present(folder_ / new_ / *name) || !is_present(folder_ / *name)) continue;
      if (stamp_of(folder_ / *name) != text_in(stamps, *name)) fail("{} has been changed since", *name);
      move(*name, new_ / *name);
    }
    std::vector<fs::path> retired = files_under(folder_ / old_);
    std::ranges::partition(retired, [&](const fs::path& name) { return name != text_in(journal, "last"); });
    for (const fs::path& name : retired) move(old_ / name, name);
    sync_folder(folder_);
  }

 private:
  /// It never replaces a file, and never leaves the folder through a link.
  void move(const fs::path& from, const fs::path& to) const {
    for (fs::path parent : {from.parent_path(), to.parent_path()}) {
      for (; !parent.empty(); parent = parent.parent_path()) {
        if (fs::is_symlink(folder_ / parent))
          fail("{}: expected a folder, found a link", (folder_ / parent).string());
      }
    }
    if (is_present(folder_ / to)) fail("{}: expected no file here, found one", (folder_ / to).string());
    fs::create_directories((folder_ / to).parent_path());
    rename_or_fail(folder_ / from, folder_ / to);
  }

  fs::path folder_, old_ = fs::path(kCommitFolder) / "old", new_ = fs::path(kCommitFolder) / "new";
};

}  // namespace

bool is_scratch(const fs::path& name) {
  return name.native().starts_with(kPartial) && name.native().size() == kPartial.size() + 8;
}

void settle(const fs::path& folder) {
  const fs::path pending = folder / kCommitFolder;
  while (is_present(pending)) {
    const int lock = lock_folder(pending, true);
    if (lock < 0) continue;  // It has finished meanwhile.
    const std::shared_ptr<void> unlock(nullptr, [lock](void*) { close(lock); });
    try {
      Commit(folder).undo();
      const fs::path spent = folder / unused_name();
      rename_or_fail(pending, spent);
      fs::remove_all(spent);
    } catch (const std::exception& error) {
      fail("{}: a write to it was cut off, and cannot be undone: {}. The old files are in {}",
           folder.string(), error.what(), (pending / "old").string());
    }
  }
}

ScratchFolder::ScratchFolder(const fs::path& destination) : destination_(resolved(destination)) {
  settle(destination_);
  remove_abandoned(destination_), remove_abandoned(destination_.parent_path());
  const fs::path home = fs::is_directory(destination_) ? destination_ : destination_.parent_path();
  std::error_code error;
  if (fs::create_directories(home, error); error)
    fail("{}: cannot create: {}", home.string(), error.message());
  while (lock_ < 0) {  // Until it is locked, another writer may take it for abandoned.
    path_ = home / unused_name();
    if (mkdir(path_.c_str(), 0777) == 0) {
      lock_ = lock_folder(path_, true);
    } else if (errno != EEXIST) {
      fail_system("write here", home);
    }
  }
  fs::create_directory(files(), error);  // If this fails, so does the first write.
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);  // After a commit, it holds the old files.
  close(lock_);
}

void ScratchFolder::commit(const Replaced& replaced, const fs::path& last) const {
  throw_if_interrupted();
  sync_folder(files());
  if (!is_present(destination_) && rename(files().c_str(), destination_.c_str()) == 0)
    return sync_folder(destination_.parent_path());

  std::vector<fs::path> incoming = files_under(files());
  std::ranges::partition(incoming, [&](const fs::path& name) { return name != last; });
  inherit_permissions(destination_, files(), incoming, last);
  Json journal{{"last", last}, {"order", incoming}};
  for (const fs::path& name : incoming) journal["stamps"][name] = stamp_of(files() / name);
  write_json(path_ / kJournal, journal);
  sync_folder(path_);

  const fs::path pending = destination_ / kCommitFolder;
  while (rename(path_.c_str(), pending.c_str()) != 0) {
    if (errno != ENOTEMPTY && errno != EEXIST) fail_system("move the finished files here", destination_);
    settle(destination_);
  }
  sync_folder(destination_);
  const Commit moves(destination_);
  try {
    std::vector<fs::path> retired = replaced(incoming);
    std::ranges::partition(retired, [&](const fs::path& name) { return name == last; });
    for (const fs::path& name : retired) moves.retire(name);
    sync_folder(pending / "old");
    for (const fs::path& name : incoming) moves.install(name);
    sync_folder(destination_);
    rename_or_fail(pending, path_);
  } catch (...) {
    moves.undo();
    rename_or_fail(pending, path_);
    throw;
  }
  sync_folder(destination_);
}

}  // namespace nybble
