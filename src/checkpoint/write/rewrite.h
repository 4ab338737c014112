// Writing a new checkpoint from an open one. Layers stream through in pieces, so memory stays small.
#pragma once

#include <functional>
#include <set>

#include "checkpoint/layers/fidelity.h"
#include "checkpoint/read/checkpoint.h"
#include "checkpoint/read/engines.h"

namespace nybble {

/// `done` and `total` count bytes of the source. A job may go over them in several phases; one that
/// cannot be counted has a total of 1.
using Progress = std::function<void(std::string_view phase, size_t done, size_t total)>;

/// What a model card says of a checkpoint's making. Any part may be empty.
struct Provenance {
  fs::path source;
  std::string hub_name;  // The source's, unless its path tells.
  std::string command;
  std::vector<std::string> measurements;
};

struct RewriteOptions {
  std::string dialect = "compressed-tensors";
  bool overwrite = false;
  bool search = false, reports = false;  // For quantising: see QuantizeOptions and RewriteSummary.
  size_t shard_bytes = 5'000'000'000;
  int64_t piece_elements = 1 << 24;
  std::vector<std::string> old_conflicts;  // Merged groups that disagreed where the layers came from.
  Progress progress = [](std::string_view, size_t, size_t) {};
  Provenance provenance;
  std::function<void()> release_pages = [] {};  // Of other files than the source's that layers lie in.
};

struct LayerError {
  std::string module;
  double relative_error, cosine;
  std::string change;  // For a conversion, such as "nvfp4 -> mxfp4".
};

struct RewriteSummary {
  size_t layers = 0;  // That changed form.
  size_t source_bytes = 0, written_bytes = 0;
  std::map<std::string, std::vector<std::string>> kept;  // Matrices left as they were, by reason.
  std::vector<std::string> files_left_out;
  std::vector<std::string> notes;
  std::vector<LayerError> requantised;  // Worst first.
  std::vector<LayerReport> reports;
  std::set<Format> formats;                     // That layers were quantised to.
  int64_t packed_weights = 0, all_weights = 0;  // In the new checkpoint.
  std::vector<EngineVerdict> engines;

  double percent_packed() const {
    return 100.0 * static_cast<double>(packed_weights) / static_cast<double>(all_weights);
  }
};

}  // namespace nybble
