// What a checkpoint holds, whatever its dialect: all mapped and none copied.
#pragma once

#include "checkpoint/files/checksums.h"
#include "checkpoint/layers/layer.h"

namespace nybble {

/// For files that do not say what they are.
struct ReadOptions {
  std::string dialect;  // Empty to detect it; "plain" for none.
  std::string
      nibbles;  // "low" or "high": the half of a byte that holds the even column. Empty for the dialect's.
};

struct Contents {
  fs::path path, folder;
  std::map<fs::path, MappedFile> shards;     // By file name.
  fs::path index;                            // The name of the shards' index, if there is one.
  std::map<std::string, fs::path> overlaid;  // Tensors that lie in several shards, and the one that counts.
  Metadata metadata;                         // Of the shards.
  Json config = Json::object();              // config.json
  Family family;                             // From the config.
  std::string_view dialect = "plain";

  std::vector<Layer> layers;
  TensorMap plain;

  /// Settings that belong to no layer.
  ///   kv_cache   "FP8", "NVFP4", or a scheme of compressed-tensors that has no such name
  ///   kv_scales  {"<attention module>.k": number, "<attention module>.v": number}
  ///   mage_vl    the hints of that runtime that change no result
  Json settings = Json::object();

  std::vector<Checksum> checksums;
  std::vector<std::string> warnings;

  /// Adds a warning about these modules, if there are any.
  void warn(std::string_view what, const std::vector<std::string>& modules);

  bool has_file(const char* name) const { return is_present(folder / name); }

  /// quantization_config, or null.
  const Json& quantization() const;

  /// Those of the checksums that are of shards.
  std::vector<Checksum> shard_sums() const;

  /// Throws unless the shards have the sums that a manifest gives for them.
  void check_shard_sums() const;

  /// Throws on NaN in a plain tensor or a bias. Packing a layer checks the rest of it.
  void check_plain_values() const;

  void release_pages() const;
};

/// Whether a tensor's name is that of a scale or offset of the KV cache, or of another input of attention.
bool is_of_the_cache(std::string_view name);

/// A tensor of the module that could change its result, as zero points, column orders and rotations do. Those
/// of the KV cache and of submodules could not.
const Tensor* stray_tensor(const TensorMap& tensors, const std::string& module,
                           std::string_view allowed = "");

}  // namespace nybble
