// The safetensors container: a little-endian U64 header length, a JSON header, then the tensors' bytes with
// no gap or overlap. It promises no alignment.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "nybble/types.h"

namespace nybble {

using Shape = std::vector<int64_t>;

struct TensorSpec {
  std::string name;
  std::string dtype;  // As the header spells it: "BF16", "F8_E4M3", "U8" and so on.
  Shape shape;

  int64_t elements() const;
  size_t bytes() const;

  /// Empty unless it is F32, F16 or BF16.
  std::optional<DType> float_type() const;

  /// Such as "U8 [64, 32]".
  std::string type_and_shape() const;
};

std::string safetensors_name(DType dtype);

struct Tensor : TensorSpec {
  const char* data = nullptr;
};

/// The tensors point into `file`. Errors name no file.
std::vector<Tensor> parse_safetensors(std::string_view file);

/// Writes model.safetensors, or numbered shards and their index. The headers go first; the data may then
/// arrive in pieces, a tensor's own in order, so that no tensor has to be in memory whole.
class SafetensorsWriter {
 public:
  /// The tensors of a group stay in one shard.
  SafetensorsWriter(const fs::path& folder, const std::vector<std::vector<TensorSpec>>& groups,
                    size_t shard_bytes);

  void append(const std::string& name, const void* data, size_t bytes);

  /// Throws unless every tensor is complete.
  void finish();

 private:
  struct Slot {
    OutputFile* file;
    size_t next, end;
  };

  void start_shard(const fs::path& path, std::vector<TensorSpec> tensors);

  std::deque<OutputFile> files_;
  std::map<std::string, Slot> slots_;
};

}  // namespace nybble
