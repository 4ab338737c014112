// File plumbing: mapped input, and output that is synced.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace nybble {

namespace fs = std::filesystem;

/// Copies share one mapping.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

  /// Takes the pages that have been read out of the process's resident set. They stay in the page cache.
  void release_pages() const;

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

/// A link that leads nowhere counts, so that reading it gives an error and it is not taken for absent.
bool is_present(const fs::path& path);

void refuse_lfs_pointer(std::string_view contents);

class OutputFile {
 public:
  explicit OutputFile(fs::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write_at(size_t offset, std::string_view bytes);

  /// Returns once the bytes are on the disk.
  void finish();

 private:
  fs::path path_;
  int descriptor_;
};

void write_file(const fs::path& path, std::string_view bytes);

/// Makes a folder's entries survive a power cut, where the file system can.
void sync_folder(const fs::path& path);

/// Absolute, with links followed as far as it exists.
fs::path resolved(const fs::path& path);

/// Whether a name from a file stays inside the folder that it is relative to.
bool stays_inside(const fs::path& relative);

/// Throws with errno's text.
[[noreturn]] void fail_system(const char* action, const fs::path& path);

}  // namespace nybble
