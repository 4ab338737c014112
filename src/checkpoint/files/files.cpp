#include "checkpoint/files/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "checkpoint/files/interrupts.h"
#include "support/fail.h"

namespace nybble {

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
    throw_if_interrupted();
    const ssize_t written = pwrite(descriptor_, bytes.data(), std::min<size_t>(bytes.size(), 64 << 20),
                                   static_cast<off_t>(offset));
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

void sync_folder(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

bool stays_inside(const fs::path& relative) {
  return !relative.empty() && relative.is_relative() && std::ranges::count(relative, fs::path("..")) == 0 &&
         relative.native().find('\0') == std::string::npos;
}

void fail_system(const char* action, const fs::path& path) {
  fail("{}: cannot {}: {}", path.string(), action, std::strerror(errno));
}

}  // namespace nybble
