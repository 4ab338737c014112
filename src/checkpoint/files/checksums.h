// The sizes and SHA-256 sums that a manifest promises.
#pragma once

#include "checkpoint/files/json.h"

namespace nybble {

struct Checksum {
  fs::path file;
  uint64_t bytes;
  std::string sha256;
};

/// From {<file>: {bytes, sha256}}. Refuses names that leave the folder.
std::vector<Checksum> parse_checksums(const Json& files, const fs::path& folder);

/// The inverse, for files in one folder.
Json checksums_of(const std::vector<fs::path>& files);

void check_size(const Checksum& promised);

/// Reads the files, in parallel. Returns what is wrong with each one that differs.
std::vector<std::string> failed_checksums(const std::vector<Checksum>& promised);

}  // namespace nybble
