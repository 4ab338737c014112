// Loading the layers of a checkpoint in any dialect. Link nybble::checkpoint for it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "nybble/fused.h"

namespace nybble {

/// A layer that is ready for fused_linear(). Copies share its memory, which outlives the reader.
struct LoadedLayer {
  Projection projection;  ///< With its bias, transforms and corrections. It leaves activations as they are.
  ActivationOptions checkpoint_activations;  ///< What the checkpoint's own runtime does to them.
  std::shared_ptr<const void> memory;
};

/// The files stay mapped, and nothing is read until it is asked for.
class CheckpointReader {
 public:
  /// `path` is a folder or one safetensors file. Checks the shards' sums, if the dialect has any.
  explicit CheckpointReader(const std::filesystem::path& path);

  std::vector<std::string> layers() const;  ///< The names of the quantised modules.
  const std::vector<std::string>& warnings() const;

  /// For inputs of `dtype`. Of a stack of experts it takes one. Waits for the stream.
  LoadedLayer load(const std::string& module, DType dtype, const Device& device = {},
                   int64_t expert = 0) const;

  /// A tensor that is not quantised, such as a norm's weight, in row-major order.
  std::vector<float> plain(const std::string& tensor) const;

 private:
  struct Files;
  std::shared_ptr<const Files> files_;
};

}  // namespace nybble
