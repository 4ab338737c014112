// File plumbing: mapped input, and output that appears whole or not at all.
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

/// Whether `path` is `folder` or lies in it, once links are followed.
bool is_within(const fs::path& path, const fs::path& folder);

/// A hidden folder beside `destination` that takes its name on commit(), and is removed otherwise. Those that
/// killed processes left are removed too.
class StagedFolder {
 public:
  /// Refuses a destination that holds anything, unless it is a checkpoint and may be replaced.
  StagedFolder(const fs::path& destination, bool replace);
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const fs::path& path() const { return path_; }
  void commit();

 private:
  fs::path destination_, path_;
  bool replaces_;
  int lock_ = -1;  // Held on the folder for as long as this process writes it.
};

}  // namespace nybble
