// A fixture for tests that work on files.
#pragma once

#include "../support/support.h"
#include "checkpoint/jobs/convert.h"
#include "checkpoint/jobs/quantize.h"

namespace nybble::test {

inline Tensor stored(const std::string& name, const Dense& values) {
  return Tensor::of({name, safetensors_name(values.dtype), {values.rows, values.cols}},
                    std::string(values.bytes.begin(), values.bytes.end()));
}

inline Tensor filled(const TensorSpec& spec, uint8_t byte = 0) {
  return Tensor::of(spec, std::string(spec.bytes(), static_cast<char>(byte)));
}
inline Tensor scalar(const std::string& name, float value) {
  return Tensor::of({name, "F32", {}}, std::vector{value});
}
inline std::string_view bytes_of(const Tensor& tensor) { return {tensor.data, tensor.bytes()}; }

inline testing::AssertionResult mentions(const std::vector<std::string>& lines, std::string_view text) {
  for (const std::string& line : lines) {
    if (line.find(text) != std::string::npos) return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the lines were " << testing::PrintToString(lines);
}

class Checkpoints : public testing::Test {
 protected:
  void SetUp() override {
    // Syncing to a disk would be most of the time.
    const fs::path parent = fs::exists("/dev/shm") ? "/dev/shm" : fs::temp_directory_path();
    root_ = parent / ("nybble-test-" + std::to_string(std::random_device()()));
    fs::create_directory(root_);
  }
  void TearDown() override { fs::remove_all(root_); }

  fs::path at(const std::string& name) const { return root_ / name; }

  fs::path save(const std::string& name, const std::vector<Tensor>& tensors, const std::string& config = "{}",
                size_t shard_bytes = 1 << 30, const Metadata& metadata = {}) const {
    fs::remove_all(at(name));
    fs::create_directory(at(name));
    std::vector<std::vector<TensorSpec>> groups;
    groups.reserve(tensors.size());
    for (const Tensor& tensor : tensors) groups.push_back({tensor});
    SafetensorsWriter writer(at(name), groups, shard_bytes, metadata);
    for (const Tensor& tensor : tensors) writer.write(tensor.name, 0, tensor.data, tensor.bytes());
    writer.finish();
    write_file(at(name) / "config.json", config);
    return at(name);
  }

  fs::path small_model() const { return save("in", {stored("fc.weight", Dense(DType::f32, 4, 32).fill(1))}); }

 private:
  fs::path root_;
};

}  // namespace nybble::test
