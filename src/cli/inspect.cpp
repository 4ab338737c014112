// What `inspect` prints.
#include <algorithm>
#include <set>

#include "checkpoint/layers/runnable.h"
#include "cli/report.h"
#include "support/fail.h"

namespace nybble::cli {
namespace {

struct Tally {
  size_t count = 0, parameters = 0, bytes = 0;

  void add(int64_t more_parameters, size_t more_bytes) {
    ++count, parameters += more_parameters, bytes += more_bytes;
  }
  double bits() const {
    return 8 * static_cast<double>(bytes) / static_cast<double>(std::max<size_t>(parameters, 1));
  }
  Json json() const {
    return {{"count", count}, {"parameters", parameters}, {"bytes", bytes}, {"bits_per_weight", bits()}};
  }
};

/// What there is to say about a layer beside its format.
std::string details_of(const Layer& layer) {
  std::vector<std::string> words;
  const auto say = [&](bool applies, const std::string& text) {
    if (applies) words.push_back(text);
  };
  const auto length = [&](Part part) { return layer.has(part) ? layer[part].shape[0] : 0; };
  say(layer.experts > 0, formatted("{} experts", layer.experts));
  say(layer.e5m2, "E5M2");
  say(layer.int8, "INT8");
  say(layer.has(Part::channel_scales), "channel scales");
  say(layer.input_blocks.size > 0, formatted("input transform of {}", layer.input_blocks.size));
  say(layer.output_blocks.size > 0, formatted("output transform of {}", layer.output_blocks.size));
  say(layer.has(Part::rotation_pairs), formatted("{} rotations", length(Part::rotation_pairs)));
  const int64_t rank = length(Part::low_rank_down) + length(Part::residual_down);
  say(rank > 0, formatted("correction of rank {}", rank));
  say(layer.has(Part::sparse_indices), formatted("{} corrected channels", length(Part::sparse_indices)));
  say(layer.activations != Activations::automatic,
      formatted("{}{} activations{}", layer.has(Part::input_scale) ? "static " : "", name(layer.activations),
                layer.exact_tokens > 0 ? formatted(" above M = {}", layer.exact_tokens) : ""));
  return formatted("{}", fmt::join(words, ", "));
}

struct Inspection {
  std::map<std::array<std::string, 3>, Tally> groups;  // By name, format and details.
  Tally total, quantised;
  size_t memory = 0;  // Once loaded, with the weights packed.
  std::set<std::string> unsupported;

  explicit Inspection(const Checkpoint& checkpoint) {
    std::set<std::string> shared;
    for (const Layer& layer : checkpoint.layers) {
      Tally& group = groups[{printable(pattern_of(layer.module)), std::string(name(layer.shape.format)),
                             details_of(layer)}];
      for (Tally* tally : {&group, &quantised, &total}) tally->add(layer.elements(), layer.bytes());
      memory += layer.matrices() * weight_sizes(layer.shape).packed;
      memory += running_bytes(layer, shared);
      if (layer.has(Part::bias)) add_plain(layer[Part::bias]);
      if (const std::string reason = layer.why_unsupported(); !reason.empty()) unsupported.insert(reason);
    }
    for (const auto& [name, tensor] : checkpoint.plain) add_plain(tensor);
  }

  void add_plain(const Tensor& tensor) {
    for (Tally* tally : {&groups[{printable(pattern_of(tensor.name)), tensor.dtype, ""}], &total})
      tally->add(tensor.elements(), tensor.bytes());
    memory += tensor.bytes();
  }
};

}  // namespace

void print_inspection(const Checkpoint& checkpoint, bool json) {
  const Inspection found(checkpoint);
  const std::vector<std::string> warnings = suspicions(checkpoint);
  if (json) {
    Json out{{"dialect", checkpoint.dialect}, {"files", checkpoint.shards.size()},
             {"total", found.total.json()},   {"quantized", found.quantised.json()},
             {"memory_bytes", found.memory},  {"cannot_run", found.unsupported},
             {"warnings", warnings},          {"groups", Json::array()}};
    for (const auto& [key, tally] : found.groups) {
      out["groups"]
          .emplace_back(tally.json())
          .update({{"name", key[0]}, {"format", key[1]}, {"details", key[2]}});
    }
    return print_json(out);
  }
  size_t width = 9;
  for (const auto& [key, tally] : found.groups) width = std::max(width, key[0].size());
  const auto row = [&](const std::array<std::string, 3>& key, const Tally& tally) {
    result("{:{}}  {:10} {:5} {:15} {:>10} {:6.2f}{}", key[0], width, key[1], tally.count, tally.parameters,
           size_text(tally.bytes), tally.bits(), key[2].empty() ? "" : "  " + key[2]);
  };
  result("dialect: {}", checkpoint.dialect);
  result("files: {}", checkpoint.shards.size());
  result("memory for the weights: {}", size_text(found.memory));
  if (!found.unsupported.empty())
    result("converts, but does not run: it has {}", fmt::join(found.unsupported, "; "));
  result("");
  result("{:{}}  {:10} {:>5} {:>15} {:>10} {:>6}", "name", width, "format", "count", "parameters", "size",
         "bits");
  for (const auto& [key, tally] : found.groups) row(key, tally);
  if (found.quantised.count > 0) row({"quantised"}, found.quantised);
  row({"total"}, found.total);
  for (const std::string& warning : warnings) result("suspicious: {}", warning);
}

}  // namespace nybble::cli
