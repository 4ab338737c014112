#include "cli/report.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <numeric>

#include "support/fail.h"

namespace nybble::cli {
namespace {

void print_errors(const std::vector<LayerError>& layers) {
  result("{:>14} {:>9}  layer", "relative error", "cosine");
  for (const LayerError& layer : layers) {
    result("{:14.3e} {:9.6f}  {}{}", layer.relative_error, layer.cosine, layer.module,
           layer.change.empty() ? "" : " (" + layer.change + ")");
  }
}

void print_engines(const std::vector<EngineVerdict>& verdicts) {
  for (const std::string& line : lines_on(verdicts)) remark("{}", line);
}

}  // namespace

void write_out(const std::string& text) {
  const bool failed = std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0;
  if (failed && errno != EPIPE) fail_system("write", "standard output");
}

void print_json(const Json& value) {
  write_out(value.dump(2, ' ', true, Json::error_handler_t::replace) + "\n");
}

std::string size_text(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return formatted("{:.2f} GB", value / 1e9);
  return value >= 1e5 ? formatted("{:.1f} MB", value / 1e6) : formatted("{:.1f} kB", value / 1e3);
}

Progress progress_on_stderr() {
  // A terminal gets one line that changes; a log gets a line for each fifth.
  const bool terminal = isatty(STDERR_FILENO) != 0;
  return [terminal, shown = size_t{0}, last_phase = std::string()](std::string_view phase, size_t done,
                                                                   size_t total) mutable {
    if (total == 1) return remark("{}", phase);
    if (std::exchange(last_phase, phase) != phase) shown = 0;
    const size_t percent = total == 0 ? 100 : done * 100 / total, step = terminal ? 1 : 20;
    if (percent / step == shown / step) return;
    shown = percent;
    const char end = terminal && percent < 100 ? '\r' : '\n';
    std::fputs(formatted("{}: {:3}% of {}{}", phase, percent, size_text(total), end).c_str(), stderr);
  };
}

void print_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) remark("warning: {}", warning);
}

void print_summary(const RewriteSummary& summary, std::string_view format, std::string_view destination) {
  for (const auto& [reason, modules] : summary.kept)
    remark("not quantised ({}): {}", reason, fmt::join(counted_by_pattern(modules), ", "));
  if (!summary.files_left_out.empty()) {
    remark("not copied: {}", fmt::join(summary.files_left_out, ", "));
  }
  for (const std::string& note : summary.notes) remark("note: {}", note);
  if (summary.packed_weights > 0) {
    remark("packed: {:.1f}% of {} parameters", summary.percent_packed(), summary.all_weights);
  }
  print_engines(summary.engines);
  if (!summary.requantised.empty()) {
    result("requantised {} of {} layers, which added:", summary.requantised.size(), summary.layers);
    print_errors(summary.requantised);
  }
  result("{}: {} layers in {}, {} -> {}", destination, summary.layers, format,
         size_text(summary.source_bytes), size_text(summary.written_bytes));
}

void write_report(const RewriteSummary& summary, const fs::path& path) {
  Json report = describe_reports(summary.reports, summary.kept);
  report["notes"] = summary.notes;
  std::ofstream file(path);
  file << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  if (!file.flush()) fail("{}: cannot write the report", path.string());
  const Json& total = report["total"];
  result("{}: {:.3f} bits a weight, relative error {:.4f}, least probe cosine {:.5f}", path.string(),
         total.value("bits_per_weight", 0.0), total.value("relative_error", 0.0),
         total.value("probe_cosine", 0.0));
}

void print_verdict(const Checkpoint& checkpoint, const Verdict& verdict, bool json) {
  if (json) {
    Json out{{"ok", verdict.faults.empty()},
             {"dialect", checkpoint.dialect},
             {"checksums", checkpoint.checksums.size()},
             {"faults", verdict.faults},
             {"warnings", verdict.warnings},
             {"layers", Json::array()},
             {"engines", Json::object()}};
    for (const auto& [engine, why_not, option] : verdict.engines)
      out["engines"][engine] = {{"loads", why_not.empty()}, {"why_not", why_not}, {"option", option}};
    for (const LayerError& layer : verdict.layers) {
      out["layers"].push_back(
          {{"name", layer.module}, {"relative_error", layer.relative_error}, {"cosine", layer.cosine}});
    }
    return print_json(out);
  }
  if (!verdict.layers.empty()) print_errors(verdict.layers);
  print_warnings(verdict.warnings);
  for (const std::string& fault : verdict.faults) remark("fault: {}", fault);
  if (!verdict.faults.empty()) return;
  print_engines(verdict.engines);
  result("ok: {}, {} quantised layers, {} other tensors, {} checksums", checkpoint.dialect,
         checkpoint.layers.size(), checkpoint.plain.size(), checkpoint.checksums.size());
}

void print_bench(const std::vector<bench::Request>& requests, const Device& device, bool json) {
  Json out{{"device", bench::describe(device)}, {"results", Json::array()}};
  if (!json) {
    result("{}; BF16 activations, cold weights, microseconds", bench::describe(device));
    result("{:5} {:28} {:16} {:>6} {:>9} {:>9} {:>9} {:>9} {:>9} {:>9} {:>7}", "layer", "subject", "kernel",
           "tokens", "qkv", "o", "gate_up", "down", "sum", "chain", "GB/s");
  }
  for (const bench::Request& request : requests) {
    for (const bench::Projection& projection : request.layer.projections) {
      out["layers"][request.layer.name].push_back({projection.rows, projection.cols});
    }
    bench::run(request, device, [&](const bench::Result& timing) {
      const double sum = std::accumulate(timing.alone.begin(), timing.alone.end(), 0.0);
      out["results"].push_back({{"layer", request.layer.name},
                                {"subject", timing.subject},
                                {"kernel", timing.kernel},
                                {"tokens", timing.tokens},
                                {"bytes", timing.bytes},
                                {"alone_us", timing.alone},
                                {"sum_us", sum},
                                {"chain_us", timing.chain}});
      if (json) return;
      result("{:5} {:28} {:16} {:6} {:9.1f} {:9.1f} {:9.1f} {:7.0f}", request.layer.name, timing.subject,
             timing.kernel, timing.tokens, fmt::join(timing.alone, " "), sum, timing.chain,
             timing.bytes / sum / 1e3);
    });
  }
  if (json) print_json(out);
}

}  // namespace nybble::cli
