// The safetensors container: a little-endian U64 header length, a JSON header, then the tensors' bytes with
// no gap or overlap. It promises no alignment.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/files/files.h"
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
  std::shared_ptr<const void> owner;  // Only for data that is not in a mapped file.

  /// F32, F16, BF16 and F64; U8 and F8_E8M0 as exponents. Throws for other types.
  std::vector<float> floats() const;

  /// I16, I32 and I64. Throws for other types.
  std::vector<int64_t> integers() const;

  /// Throws on NaN. Infinities pass, since masks hold them.
  void check_no_nan() const;

  /// For one of two dimensions that has a float_type().
  Matrix matrix() const { return {data, float_type().value(), shape[0], shape[1]}; }

  /// In a float type or an integer type, by rounding or wrapping.
  static Tensor of(const TensorSpec& spec, const std::vector<float>& values);
  static Tensor of(const TensorSpec& spec, const std::vector<int64_t>& values);
  static Tensor of(const TensorSpec& spec, std::string bytes);
};

/// Some of floats().
std::vector<float> floats_at(const Tensor& tensor, int64_t first, int64_t count);

using TensorMap = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

struct Safetensors {
  std::vector<Tensor> tensors;
  Metadata metadata;
};

/// The tensors point into `file`. Errors name no file.
Safetensors parse_safetensors(std::string_view file);

/// Writes <stem>.safetensors, or numbered shards and their index. The headers go first; the data may then
/// arrive in pieces and in any order, so that no tensor has to be in memory whole.
class SafetensorsWriter {
 public:
  /// The tensors of a group stay in one shard.
  SafetensorsWriter(const fs::path& folder, const std::vector<std::vector<TensorSpec>>& groups,
                    size_t shard_bytes, Metadata metadata = {}, const std::string& stem = "model");

  void write(const std::string& name, size_t offset, const void* data, size_t bytes);

  const std::vector<fs::path>& shards() const { return shards_; }

  /// Throws unless every tensor is complete.
  void finish();

 private:
  struct Slot {
    OutputFile* file;
    size_t begin, size, written;
  };

  void start_shard(const fs::path& path, std::vector<TensorSpec> tensors);

  Metadata metadata_;
  std::vector<fs::path> shards_;
  std::deque<OutputFile> files_;
  std::map<std::string, Slot> slots_;
};

}  // namespace nybble
