// A dialect is a mapping between files and Layers, in both directions. Each has a file in dialects/.
#pragma once

#include <functional>
#include <span>

#include "checkpoint/layers/contents.h"
#include "support/fail.h"

namespace nybble {

/// A checkpoint about to be written.
struct Draft {
  std::vector<Layer> layers;  // From the dialect's lay_out().
  std::vector<Tensor> plain;
  Json config;    // With nothing of the source's dialect left in it.
  Json settings;  // See Contents. The dialect erases those that it has written.
  Metadata metadata;
  Json manifest;  // The dialect's own file.
  std::vector<std::string> notes;

  /// The modules that a config has to list as not quantised. Experts that are plain stacks stand under each
  /// name by which engines ask for them.
  std::vector<std::string> ignored() const;
  std::vector<std::string> packed() const;
};

/// A layer as a dialect stores it, or else why the dialect cannot.
struct Fit : Layer {
  std::string refusal;

  explicit operator bool() const { return refusal.empty(); }

  /// The first reason stands.
  template <class... Values>
  const Fit& refuse(fmt::format_string<Values...> reason, Values&&... values) {
    if (refusal.empty()) refusal = formatted(reason, std::forward<Values>(values)...);
    return *this;
  }
};

enum class Stacks : uint8_t {
  never,
  as_given,
  transposed,  // For the families that have them so; see Family::modelopt_stacks.
  always,
};

struct Dialect {
  std::string_view name;
  std::vector<Format> formats;  // In the order of preference, for a layer whose own format will not do.

  bool (*claims)(const Contents&);

  /// Moves the quantised layers out of the checkpoint's plain tensors. The tensors decide each layer's
  /// format.
  void (*read)(Contents&, const ReadOptions&);

  /// The layer as the dialect would store it, without the parts that have no place there. Parts come back
  /// with no data, unless the dialect has made them up.
  Fit (*lay_out)(const Layer&);

  /// Fills in the draft's config, metadata and manifest.
  void (*describe)(Draft&);

  const char* manifest = nullptr;       // The name of its own JSON file.
  const char* checksums_key = nullptr;  // Where in that the shards' sums go.
  bool one_file = false;
  std::string (*rename)(const std::string&) = nullptr;  // For every tensor and module.
  bool merged_by_engines = false;                       // See merge_key().
  Stacks stacks = Stacks::never;
};

std::span<const Dialect* const> dialects();
const Dialect& find_dialect(std::string_view name);

namespace dialect {
extern const Dialect kBlockFp8, kComfyUi, kCompressedTensors, kGptOss, kMageVl, kModelOpt, kNybble,
    kParoQuant, kQuark, kS2Pro;
}

}  // namespace nybble
