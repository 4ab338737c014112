// An open checkpoint: its config, its quantised layers and its other tensors, all mapped and none copied.
#pragma once

#include "checkpoint/layer.h"

namespace nybble {

using TensorMap = std::map<std::string, Tensor>;

class Checkpoint {
 public:
  /// `path` is a folder or one safetensors file. Throws unless every quantised tensor is accounted for.
  explicit Checkpoint(const fs::path& path);

  const fs::path& path() const { return path_; }

  /// config.json, or an empty object.
  const Json& config() const { return *config_; }

  /// "compressed-tensors", or "plain" if nothing is quantised.
  std::string_view dialect() const { return dialect_; }

  const std::vector<Layer>& layers() const { return layers_; }
  const TensorMap& plain_tensors() const { return plain_; }
  size_t file_count() const { return files_.size(); }

  /// Whether a file of this name, in the checkpoint's folder, is its config, its index or one of its shards.
  bool is_made_of(const fs::path& file_name) const;

 private:
  void add_file(const fs::path& file);
  void add_shards(const fs::path& index_file);
  void find_layers();

  fs::path path_;
  std::shared_ptr<const Json> config_;
  std::string_view dialect_ = "plain";
  std::map<fs::path, MappedFile> files_;  // By file name.
  std::vector<Layer> layers_;
  TensorMap plain_;
};

}  // namespace nybble
