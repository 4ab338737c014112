#include "cli/report.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "support/fail.h"

namespace nybble::cli {
namespace {

std::string size_text(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return fmt::format("{:.2f} GB", value / 1e9);
  return value >= 1e5 ? fmt::format("{:.1f} MB", value / 1e6) : fmt::format("{:.1f} kB", value / 1e3);
}

/// layers.12.mlp becomes layers.*.mlp.
std::string pattern_of(std::string_view name) {
  std::vector<std::string_view> parts;
  for (size_t begin = 0; begin <= name.size();) {
    const std::string_view part = name.substr(begin, name.find('.', begin) - begin);
    parts.push_back(!part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos ? "*"
                                                                                                    : part);
    begin += part.size() + 1;
  }
  return fmt::format("{}", fmt::join(parts, "."));
}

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

}  // namespace

RewriteOptions with_progress() {
  // A terminal gets one line that changes; a log gets a line for each fifth.
  const bool terminal = isatty(STDERR_FILENO) != 0;
  return {.progress = [terminal, shown = size_t{0}](size_t done, size_t total) mutable {
    const size_t percent = total == 0 ? 100 : done * 100 / total, step = terminal ? 1 : 20;
    if (percent / step == shown / step) return;
    shown = percent;
    fmt::print(stderr, "{:3}% of {}{}", percent, size_text(total), terminal && percent < 100 ? '\r' : '\n');
  }};
}

void print_summary(const RewriteSummary& summary, std::string_view format, std::string_view destination) {
  for (const auto& [reason, modules] : summary.kept) {
    std::set<std::string> patterns;
    for (const std::string& module : modules) {
      patterns.insert(modules.size() > 4 ? pattern_of(module) : module);
    }
    fmt::print(stderr, "not quantised ({}): {}\n", reason, fmt::join(patterns, ", "));
  }
  if (!summary.files_left_out.empty()) {
    fmt::print(stderr, "not copied: {}\n", fmt::join(summary.files_left_out, ", "));
  }
  fmt::print("{}: {} layers in {}, {} -> {}\n", destination, summary.layers, format,
             size_text(summary.source_bytes), size_text(summary.written_bytes));
}

void print_inspection(const Checkpoint& checkpoint, bool json) {
  std::map<std::pair<std::string, std::string>, Tally> groups;
  Tally total, quantised;
  for (const Layer& layer : checkpoint.layers()) {
    Tally& group = groups[{pattern_of(layer.module), std::string(name(layer.shape.format))}];
    for (Tally* tally : {&group, &quantised, &total}) {
      tally->add(layer.shape.rows * layer.shape.cols, layer.bytes());
    }
  }
  for (const auto& [name, tensor] : checkpoint.plain_tensors()) {
    for (Tally* tally : {&groups[{pattern_of(name), tensor.dtype}], &total}) {
      tally->add(tensor.elements(), tensor.bytes());
    }
  }

  if (json) {
    Json out{{"dialect", checkpoint.dialect()},
             {"files", checkpoint.file_count()},
             {"total", total.json()},
             {"quantized", quantised.json()},
             {"groups", Json::array()}};
    for (const auto& [key, tally] : groups) {
      out["groups"].emplace_back(tally.json()).update({{"name", key.first}, {"format", key.second}});
    }
    return fmt::print("{}\n", out.dump(2));
  }
  size_t width = 9;
  for (const auto& [key, tally] : groups) width = std::max(width, key.first.size());
  const auto row = [&](std::string_view label, std::string_view format, const Tally& tally) {
    fmt::print("{:{}}  {:10} {:5} {:15} {:>10} {:6.2f}\n", label, width, format, tally.count,
               tally.parameters, size_text(tally.bytes), tally.bits());
  };
  fmt::print("dialect: {}\nfiles: {}\n\n", checkpoint.dialect(), checkpoint.file_count());
  fmt::print("{:{}}  {:10} {:>5} {:>15} {:>10} {:>6}\n", "name", width, "format", "count", "parameters",
             "size", "bits");
  for (const auto& [key, tally] : groups) row(key.first, key.second, tally);
  if (quantised.count > 0) row("quantised", "", quantised);
  row("total", "", total);
}

void print_bench(const std::vector<bench::Request>& requests, const Device& device, bool json) {
  Json out{{"device", bench::describe(device)}, {"results", Json::array()}};
  if (!json) {
    fmt::print("{}; BF16 activations, cold weights, microseconds\n", bench::describe(device));
    fmt::print("{:5} {:16} {:16} {:>6} {:>9} {:>9} {:>9} {:>9} {:>9} {:>9} {:>7}\n", "layer", "subject",
               "kernel", "tokens", "qkv", "o", "gate_up", "down", "sum", "chain", "GB/s");
  }
  for (const bench::Request& request : requests) {
    for (const bench::Projection& projection : request.layer.projections) {
      out["layers"][request.layer.name].push_back({projection.rows, projection.cols});
    }
    bench::run(request, device, [&](const bench::Result& result) {
      const double sum = std::accumulate(result.alone.begin(), result.alone.end(), 0.0);
      out["results"].push_back({{"layer", request.layer.name},
                                {"subject", result.subject},
                                {"kernel", result.kernel},
                                {"tokens", result.tokens},
                                {"bytes", result.bytes},
                                {"alone_us", result.alone},
                                {"sum_us", sum},
                                {"chain_us", result.chain}});
      if (json) return;
      fmt::print("{:5} {:16} {:16} {:6} {:9.1f} {:9.1f} {:9.1f} {:7.0f}\n", request.layer.name,
                 result.subject, result.kernel, result.tokens, fmt::join(result.alone, " "), sum,
                 result.chain, result.bytes / sum / 1e3);
      std::fflush(stdout);
    });
  }
  if (json) fmt::print("{}\n", out.dump(2));
}

}  // namespace nybble::cli
