#include "checkpoint/files/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "support/fail.h"

namespace nybble {
namespace {

[[noreturn]] void fail_system(const char* action, const fs::path& path) {
  fail("{}: cannot {}: {}", path.string(), action, std::strerror(errno));
}

int open_folder(const fs::path& path) {
  return open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

/// Makes a folder's entries survive a power cut, where the file system can.
void sync_folder(const fs::path& path) {
  const int descriptor = open_folder(path);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

/// A folder that nobody has locked has lost its process. An empty one may be about to get its lock.
void remove_abandoned(const fs::path& parent, const std::string& prefix) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(parent, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix) || name.size() != prefix.size() + 8 || fs::is_empty(entry, ignored))
      continue;
    const int descriptor = open_folder(entry);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry, ignored);
    close(descriptor);
  }
}

bool holds_safetensors(const fs::path& folder) {
  return fs::is_directory(folder) &&
         std::ranges::any_of(fs::directory_iterator(folder),
                             [](const auto& entry) { return entry.path().extension() == ".safetensors"; });
}

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  std::error_code error;
  size_ = fs::file_size(path, error);
  if (error) fail("{}: cannot read: {}", path.string(), error.message());
  if (size_ == 0) return;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_system("open", path);
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (address == MAP_FAILED) fail_system("map", path);
  data_.reset(static_cast<const char*>(address),
              [address, size = size_](const char*) { munmap(address, size); });
}

void MappedFile::release_pages() const {
  if (size_ > 0) madvise(const_cast<char*>(data_.get()), size_, MADV_DONTNEED);
}

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

void refuse_lfs_pointer(std::string_view contents) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("expected the file's contents, found a Git LFS pointer: run `git lfs pull`");
  }
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_system("create", path_);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write_at(size_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_system("write", path_);
    // The disk starts on it now, while we compute, and not in finish().
    if (written >= 1 << 20)
      sync_file_range(descriptor_, static_cast<off_t>(offset), written, SYNC_FILE_RANGE_WRITE);
    offset += written;
    bytes.remove_prefix(written);
  }
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0) fail_system("write", path_);
}

void write_file(const fs::path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write_at(0, bytes);
  file.finish();
}

bool is_within(const fs::path& path, const fs::path& folder) {
  std::error_code ignored;
  for (fs::path at = resolved(path);; at = at.parent_path()) {
    if (fs::equivalent(at, folder, ignored)) return true;
    if (!at.has_relative_path()) return false;
  }
}

StagedFolder::StagedFolder(const fs::path& destination, bool replace)
    : destination_(resolved(destination)),
      replaces_(fs::exists(destination_) && !(fs::is_directory(destination_) && fs::is_empty(destination_))) {
  if (replaces_ && !replace) {
    fail("{}: expected a new or empty folder to write to, found it in use; --overwrite replaces a checkpoint",
         destination.string());
  }
  if (replaces_ && !holds_safetensors(destination_)) {
    fail("{}: expected a folder with a checkpoint to replace, found no safetensors file there",
         destination.string());
  }
  const fs::path parent = destination_.parent_path();
  const std::string prefix = formatted(".{}.partial-", destination_.filename().string());
  fs::create_directories(parent);
  remove_abandoned(parent, prefix);
  do {
    path_ = parent / formatted("{}{:08x}", prefix, std::random_device()());
  } while (!fs::create_directory(path_));
  lock_ = open_folder(path_);
  if (lock_ >= 0) flock(lock_, LOCK_EX);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);  // After a replacement, this is the old checkpoint.
  if (lock_ >= 0) close(lock_);
}

void StagedFolder::commit() {
  const auto move = [](const fs::path& from, const fs::path& to, unsigned flags = 0) {
    return renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags) == 0;
  };
  sync_folder(path_);
  if (!move(path_, destination_, replaces_ ? RENAME_EXCHANGE : 0)) {
    // Network file systems cannot exchange. Under this other name, a kill does not cost the old checkpoint.
    const fs::path old = fs::path(path_) += ".old";
    if (!replaces_ || !move(destination_, old)) fail_system("move the finished folder here", destination_);
    if (!move(path_, destination_)) {
      const int error = errno;
      move(old, destination_);
      errno = error;
      fail_system("move the finished folder here", destination_);
    }
    path_ = old;
  }
  sync_folder(destination_.parent_path());
}

}  // namespace nybble
