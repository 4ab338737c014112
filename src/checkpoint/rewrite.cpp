#include "checkpoint/rewrite.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/compressed_tensors.h"
#include "checkpoint/selection.h"
#include "formats/format.h"
#include "ops/buffer.h"
#include "support/fail.h"

namespace nybble {
namespace {

/// Some tensors of the output, and how to make them.
struct Step {
  std::vector<TensorSpec> outputs;
  size_t source_bytes;
  std::function<void(SafetensorsWriter&)> write;
};

Step copy_step(const Tensor& tensor) {
  return {{tensor}, tensor.bytes(), [&](auto& writer) {
            writer.append(tensor.name, tensor.data, tensor.bytes());
          }};
}

/// Calls work(first row, rows) on pieces of whole scale tiles.
template <class Work>
void in_pieces(const std::string& name, const WeightShape& shape, const RewriteOptions& options, Work work) {
  const int64_t rows = round_up(ceil_div(options.piece_elements, shape.cols), kScaleTile);
  for (int64_t first = 0; first < shape.rows; first += rows) {
    naming(first == 0 ? name : fmt::format("{}, counting from row {}", name, first),
           [&] { work(first, std::min(rows, shape.rows - first)); });
  }
}

/// Tokenizers, generation settings, model code and the like. Returns the files that it leaves out: weights
/// that are no part of the checkpoint, which would contradict the new ones.
std::vector<std::string> copy_companions(const Checkpoint& source, const fs::path& to) {
  const fs::path& from = source.path();
  static const std::set<fs::path> kOtherWeights{".bin",  ".ckpt",      ".gguf", ".h5", ".msgpack",
                                                ".onnx", ".onnx_data", ".ot",   ".pt", ".pth"};
  std::vector<std::string> left_out;
  for (fs::recursive_directory_iterator entry(from), end; entry != end; ++entry) {
    const fs::path relative = entry->path().lexically_relative(from);
    const std::string name = relative.string();
    if (relative.filename().string().starts_with(".")) {
      entry.disable_recursion_pending();
    } else if ((entry->is_directory() && !entry->is_symlink()) || source.is_made_of(relative)) {
      continue;
    } else if (kOtherWeights.contains(relative.extension()) || name.ends_with(".bin.index.json") ||
               (entry.depth() == 0 && name.find(".safetensors") != std::string::npos) ||
               !entry->is_regular_file()) {
      left_out.push_back(name);
    } else {
      fs::create_directories((to / relative).parent_path());
      write_file(to / relative, MappedFile(entry->path()).bytes());
    }
  }
  std::ranges::sort(left_out);
  return left_out;
}

RewriteSummary run(const Checkpoint& source, const fs::path& destination, const Json& config,
                   const std::vector<Step>& steps, const RewriteOptions& options, RewriteSummary summary) {
  StagedFolder folder(destination);
  std::vector<std::vector<TensorSpec>> groups;
  for (const Step& step : steps) {
    groups.push_back(step.outputs);
    summary.source_bytes += step.source_bytes;
    for (const TensorSpec& output : step.outputs) summary.written_bytes += output.bytes();
  }
  SafetensorsWriter writer(folder.path(), groups, options.shard_bytes);
  size_t done = 0;
  for (const Step& step : steps) {
    step.write(writer);
    options.progress(done += step.source_bytes, summary.source_bytes);
  }
  writer.finish();
  write_json(folder.path() / "config.json", config);
  if (fs::is_directory(source.path())) summary.files_left_out = copy_companions(source, folder.path());
  folder.commit();
  return summary;
}

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.float_type().value(), tensor.shape[0], tensor.shape[1]};
}

/// The tensor maxima that fused layers share. A group is measured when its first member is quantised, so the
/// others are still in the page cache when their turn comes.
class SharedMaxima {
 public:
  void add(const std::string& module, const Tensor& tensor) {
    groups_[fusion_key(module)].members.push_back(&tensor);
  }

  float of(const std::string& module) {
    Group& group = groups_.at(fusion_key(module));
    for (const Tensor* member : std::exchange(group.members, {})) {
      group.maximum =
          std::max(group.maximum, naming(member->name, [&] { return max_abs(matrix_of(*member)); }));
    }
    return group.maximum;
  }

 private:
  struct Group {
    std::vector<const Tensor*> members;
    float maximum = 0;
  };
  std::map<std::string, Group> groups_;
};

Step quantize_step(const std::string& module, const Tensor& tensor, Format format, SharedMaxima& maxima,
                   const RewriteOptions& options) {
  const WeightShape shape{format, tensor.shape[0], tensor.shape[1]};
  maxima.add(module, tensor);
  return {compressed_tensors::specs(module, shape), tensor.bytes(),
          [=, &tensor, &maxima, &options](auto& writer) {
            const QuantizeOptions settings{.tensor_max = has_tensor_scale(format) ? maxima.of(module) : 0};
            in_pieces(tensor.name, shape, options, [&](int64_t first, int64_t rows) {
              Matrix piece = matrix_of(tensor);
              piece.data = tensor.data + first * shape.cols * size_of(piece.dtype), piece.rows = rows;
              const WeightSizes sizes = weight_sizes({format, rows, shape.cols});
              const Buffer codes(sizes.codes, {}), block_scales(sizes.block_scales, {}),
                  row_scales(sizes.row_scales, {});
              const MutableWeight out{
                  {format, rows, shape.cols}, codes.data(), block_scales.data(), row_scales.data()};
              compressed_tensors::append(writer, module, quantize(piece, out, {}, settings), first == 0);
            });
          }};
}

std::string why_not_quantised(const std::string& module, const Tensor& tensor, Format format,
                              const std::vector<std::string>& ignore) {
  if (tensor.shape.size() != 2 || !tensor.name.ends_with(".weight")) {
    return "not the weight of a linear layer";
  }
  if (std::string reason = reason_to_keep(module, ignore); !reason.empty()) return reason;
  if (is_embedding(module)) return "an embedding";
  if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  if (tensor.shape[1] % block_size(format) == 0) return "";
  return fmt::format("its width is not a multiple of {}", block_size(format));
}

void check_can_quantize(const Checkpoint& source) {
  if (!source.layers().empty()) {
    fail("{}: expected plain weights, found {} quantised layers; `convert --to bf16` undoes them",
         source.path().string(), source.layers().size());
  }
  const Json type = source.config().value("model_type", Json());
  for (const char* transposed : {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}) {
    if (type != transposed) continue;
    fail("{}: expected Linear layers, found model type {}, whose Conv1D weights are transposed",
         source.path().string(), type.dump());
  }
}

}  // namespace

RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination, Format format,
                                   const std::vector<std::string>& ignore, const RewriteOptions& options) {
  check_can_quantize(source);
  RewriteSummary summary;
  SharedMaxima maxima;
  std::vector<Step> steps;
  std::set<std::string> ignored{"lm_head"};  // A tied head is in the model, but not in the file.
  std::set<std::string> unmatched(ignore.begin(), ignore.end());
  for (const auto& [name, tensor] : source.plain_tensors()) {
    const std::string module = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
    std::erase_if(unmatched, [&](const std::string& pattern) { return matches(pattern, module); });
    const std::string reason = why_not_quantised(module, tensor, format, ignore);
    if (reason.empty()) {
      steps.push_back(quantize_step(module, tensor, format, maxima, options));
      ++summary.layers;
      continue;
    }
    steps.push_back(copy_step(tensor));
    if (tensor.shape.size() < 2 || !tensor.float_type()) continue;
    summary.kept[reason].push_back(module);
    if (name.ends_with(".weight")) ignored.insert(module);
  }
  if (!unmatched.empty()) {
    fail("{}: no module matches the pattern '{}'", source.path().string(), *unmatched.begin());
  }
  if (summary.layers == 0) {
    fail("{}: expected linear layers that {} can hold, found none", source.path().string(), name(format));
  }

  Json config = source.config();
  config["quantization_config"] =
      compressed_tensors::quantization_config(format, {ignored.begin(), ignored.end()});
  return run(source, destination, config, steps, options, summary);
}

RewriteSummary dequantize_checkpoint(const Checkpoint& source, const fs::path& destination, DType dtype,
                                     const RewriteOptions& options) {
  if (source.layers().empty()) {
    fail("{}: expected quantised layers to convert, found none", source.path().string());
  }
  std::vector<Step> steps;
  for (const auto& [name, tensor] : source.plain_tensors()) steps.push_back(copy_step(tensor));
  for (const Layer& layer : source.layers()) {
    const TensorSpec output{
        layer.module + ".weight", safetensors_name(dtype), {layer.shape.rows, layer.shape.cols}};
    steps.push_back({{output}, layer.bytes(), [=, &layer, &options](auto& writer) {
                       const LayerWeight weight(layer);
                       in_pieces(layer.module, layer.shape, options, [&](int64_t first, int64_t rows) {
                         const Buffer values(rows * layer.shape.cols * size_of(dtype), {});
                         dequantize(weight.rows(first, rows), {values.data(), dtype, rows, layer.shape.cols});
                         writer.append(output.name, values.data(), values.size());
                       });
                     }});
  }
  Json config = source.config();
  config.erase("quantization_config");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) {
      config[key] = dtype == DType::f32 ? "float32" : dtype == DType::f16 ? "float16" : "bfloat16";
    }
  }
  return run(source, destination, config, steps, options, {.layers = source.layers().size()});
}

}  // namespace nybble
