// File plumbing: mapped input, output that appears whole or not at all, and JSON.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string_view>

namespace nybble {

namespace fs = std::filesystem;
using Json = nlohmann::json;

class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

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

/// A hidden folder beside `destination` that takes its name on commit(), and is removed otherwise.
class StagedFolder {
 public:
  /// Refuses a destination that holds anything.
  explicit StagedFolder(const fs::path& destination);
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const fs::path& path() const { return path_; }
  void commit();

 private:
  fs::path destination_, path_;
};

/// Expects an object, nested at most 64 deep. Its errors name no file.
Json parse_json_object(std::string_view text, bool refuse_repeated_keys = false);

/// Files as Python reads and writes them: NaN and Infinity survive a round trip.
Json read_json_object(const fs::path& path);
void write_json(const fs::path& path, const Json& value);

}  // namespace nybble
