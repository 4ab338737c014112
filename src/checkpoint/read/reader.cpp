// The public way from files to layers that run.
#include <algorithm>
#include <list>

#include "checkpoint/layers/runnable.h"
#include "checkpoint/layers/storage.h"
#include "checkpoint/read/checkpoint.h"
#include "formats/input.h"
#include "nybble/checkpoint.h"
#include "ops/buffer.h"
#include "support/fail.h"

namespace nybble {
namespace {

/// Makes a layer's arrays on the device, and owns them.
class LayerMemory {
 public:
  explicit LayerMemory(const Device& device) : device_(device) {}

  PackedWeight weight(const Weight& portable) {
    const Buffer on_host(weight_sizes(portable.shape).packed, Device::cpu());
    PackedWeight packed = pack(portable, on_host.data());
    packed.data = copy_of(on_host.span());
    return packed;
  }

  Matrix matrix(std::span<const float> values, DType dtype, int64_t rows) {
    if (values.empty()) return {};
    const int64_t count = std::ssize(values);
    std::vector<std::byte> bytes(count * size_of(dtype));
    write_floats({bytes.data(), dtype, 1, count}, 0, 0, count, values.data());
    return {copy_of(bytes), dtype, rows, count / rows};
  }

  Transform transform(const OwnedTransform& owned) {
    if (owned.is_empty()) return {};
    const TransformSpec spec = owned.spec();
    return pack_transform(spec, buffers_.emplace_back(transform_bytes(spec), device_).data(), device_);
  }

 private:
  const void* copy_of(std::span<const std::byte> bytes) {
    buffers_.emplace_back(bytes.size(), device_).copy_from(bytes.data());
    return buffers_.back().data();
  }

  Device device_;
  std::list<Buffer> buffers_;
};

/// A stack keeps its biases in a plain tensor.
std::vector<float> bias_of(const Checkpoint& checkpoint, const Layer& layer, int64_t expert) {
  if (layer.has(Part::bias)) return layer[Part::bias].floats();
  const auto found = checkpoint.plain.find(layer.module + "_bias");
  if (layer.experts == 0 || found == checkpoint.plain.end()) return {};
  const int64_t rows = layer.shape.rows;
  if (found->second.shape != Shape{layer.experts, rows})
    fail("expected a bias of [{}, {}], found {}", layer.experts, rows, found->second.type_and_shape());
  const std::vector<float> all = found->second.floats();
  return {all.begin() + expert * rows, all.begin() + (expert + 1) * rows};
}

}  // namespace

struct CheckpointReader::Files : Checkpoint {
  using Checkpoint::Checkpoint;
};

CheckpointReader::CheckpointReader(const fs::path& path) {
  try {
    files_ = std::make_shared<Files>(path);
    files_->check_shard_sums();
  } catch (const fs::filesystem_error& error) {
    throw Error(error.what());
  }
}

std::vector<std::string> CheckpointReader::layers() const {
  std::vector<std::string> names(files_->layers.size());
  std::ranges::transform(files_->layers, names.begin(), &Layer::module);
  return names;
}

const std::vector<std::string>& CheckpointReader::warnings() const { return files_->warnings; }

LoadedLayer CheckpointReader::load(const std::string& module, DType dtype, const Device& device,
                                   int64_t expert) const {
  const auto layer = std::ranges::find(files_->layers, module, &Layer::module);
  if (layer == files_->layers.end())
    fail("{}: expected a quantised layer out of {}; found '{}'", files_->path.string(), some_of(layers()),
         module);
  return naming(module, [&] {
    if (!layer->why_unsupported().empty())
      fail("expected a layer that runs, found {}", layer->why_unsupported());
    if (expert < 0 || expert >= layer->matrices())
      fail("expected an expert from 0 to {}, found {}", layer->matrices() - 1, expert);
    const auto memory = std::make_shared<LayerMemory>(device);
    const int64_t rows = layer->shape.rows;
    const Correction correction = correction_of(*layer);
    const Projection projection{.weight = memory->weight(read_piece(*layer, {expert, 0, rows}).view),
                                .bias = memory->matrix(bias_of(*files_, *layer, expert), DType::f32, 1),
                                .transform = memory->transform(input_transform(*layer)),
                                .down = memory->matrix(correction.down, dtype, correction.rank),
                                .up = memory->matrix(correction.up, dtype, rows),
                                .output_transform = memory->transform(output_transform(*layer))};
    files_->release_pages();
    const float scale = has_tensor_scale(layer->activations) ? layer->usable_input_scale(expert) : 0;
    return LoadedLayer{projection, {layer->activations, scale, layer->exact_tokens}, memory};
  });
}

std::vector<float> CheckpointReader::plain(const std::string& tensor) const {
  const auto found = files_->plain.find(tensor);
  if (found == files_->plain.end())
    fail("{}: expected the name of a plain tensor, found '{}'", files_->path.string(), tensor);
  return found->second.floats();
}

}  // namespace nybble
