// What each command does. What it prints is in report.cpp.
#include <fcntl.h>

#include <algorithm>
#include <csignal>

#include "checkpoint/jobs/convert.h"
#include "checkpoint/jobs/pipeline.h"
#include "checkpoint/write/destination.h"
#include "checkpoint/write/output.h"
#include "cli/cli.h"
#include "cli/report.h"

namespace nybble::cli {
namespace {

[[noreturn]] void needs_python(std::string_view what) {
  throw UsageError(formatted("{}: use the `nybble` command that pip installs", what));
}

RewriteOptions options_for(const Command& command) {
  Provenance provenance = command.provenance;
  if (provenance.source.empty()) provenance.source = command.source;
  return {.dialect = command.dialect,
          .overwrite = command.overwrite,
          .search = command.method != "rtn",
          .reports = !command.report.empty(),
          .progress = progress_on_stderr(),
          .provenance = provenance};
}

Policy policy_for(const Command& command) {
  Recipe defaults{command.format.empty() ? Format::nvfp4 : parse_format(command.format)};
  if (!command.activations.empty()) defaults.activations = parse_activations(command.activations);
  const Policy policy = command.policy.empty() ? Policy(defaults) : Policy::load(command.policy, defaults);
  const bool runs_model = command.calibrates() || policy.budget() > 0;
  if (!runs_model && (!command.text.empty() || command.tokens > 0 || command.context > 0 || command.seed > 0))
    throw UsageError(
        "--text, --tokens, --context and --seed: only --method calibrated or distilled, and a budget, read a "
        "text");
  if (runs_model && command.imports())
    throw UsageError(
        "--scaling-report, --learned-rounding and --rotations: they take the place of calibration and a "
        "budget");
  return policy;
}

/// The report may go into the new checkpoint's folder.
void check_report_path(const Command& command, const Checkpoint& source) {
  const fs::path report = command.report, folder = fs::absolute(report).parent_path();
  if (fs::is_directory(report) ||
      !(resolved(folder) == resolved(command.destination) || fs::is_directory(folder)))
    fail("{}: expected a file in a folder that exists for the report", command.report);
  check_is_no_checkpoint_file(report, command.destination);

  std::vector<fs::path> inputs{command.policy, command.text, command.scaling_report,
                               source.folder / "config.json"};
  for (const fs::path& name : companions_of(source).files) inputs.push_back(source.folder / name);
  for (const auto& [name, file] : source.shards) inputs.push_back(source.folder / name);
  std::error_code absent;
  if (std::ranges::any_of(inputs,
                          [&](const fs::path& input) { return fs::equivalent(input, report, absent); }))
    fail("{}: expected a file for the report that this command does not read", command.report);
}

void convert(const Command& command, const std::string& shown) {
  const std::string& target = command.dialect;
  const bool plain = target == "bf16" || target == "f32";
  if (plain && !command.format.empty()) throw UsageError("--format: plain weights have none");
  const Checkpoint source(command.source, command.reading);
  print_warnings(source.warnings);
  if (plain) {
    const DType dtype = target == "f32" ? DType::f32 : DType::bf16;
    return print_summary(dequantize_checkpoint(source, command.destination, dtype, options_for(command)),
                         target, shown);
  }
  Conversion conversion{.requantize = command.requantize};
  if (!command.format.empty()) conversion.format = parse_format(command.format);
  const RewriteSummary summary =
      convert_checkpoint(source, command.destination, conversion, options_for(command));
  print_warnings(suspicions(Checkpoint(command.destination)));
  print_summary(summary, target, shown);
}

void verify_source(const Command& command) {
  const Checkpoint source(command.source, command.reading);
  const auto original = command.original.empty() ? nullptr : std::make_unique<Checkpoint>(command.original);
  const Verdict verdict = verify(source, original.get(), options_for(command));
  print_verdict(source, verdict, command.json);
  if (!verdict.faults.empty()) fail("{}: expected no fault, found {}", command.source, verdict.faults.size());
}

void time_layers(const Command& command) {
  const bool gpu = command.device == "cuda" || (command.device == "auto" && cuda_device_count() > 0);
  std::vector<std::string> layers = command.layers;
  if (layers.empty()) layers = gpu ? std::vector<std::string>{"4B", "70B"} : std::vector<std::string>{"4B"};
  std::vector<bench::Request> requests;
  for (const bench::Layer& layer : bench::kLayers) {
    if (std::ranges::count(layers, layer.name) == 0) continue;
    bench::Request& request =
        requests.emplace_back(bench::Request{layer, {}, command.batches, parse_kernel(command.kernel)});
    for (const std::string& format : command.formats)
      request.subjects.push_back(bench::parse_subject(format));
  }
  print_bench(requests, gpu ? Device::cuda() : Device::cpu(), command.json);
}

void quantize_source(const Command& command, const std::string& shown) {
  const Quantization job(command);
  if (job.needs_pytorch() && shown != command.destination)
    throw UsageError("calibration, budgets and options take one model: name its folder in the pipeline");
  if (job.needs_pytorch()) needs_python("calibration, budgets, options, rotations and S2-Pro's files");
  job.finish({}, shown);
}

/// Runs a command that writes a checkpoint, on a model or on each denoiser of a pipeline.
void rewrite(const Command& command, void (*work)(const Command&, const std::string& shown)) {
  if (!is_pipeline(command.source)) return work(command, command.destination);
  if (!command.report.empty()) throw UsageError("--report takes one model: name its folder in the pipeline");
  const auto rewrite_one = [&](const fs::path& from, const fs::path& to) {
    Command own = command;
    own.source = from, own.destination = to, own.provenance.source = command.source;
    work(own, fs::path(command.destination) / from.filename());
  };
  const std::vector<std::string> left_out =
      rewrite_pipeline(command.source, command.destination, command.overwrite, rewrite_one);
  if (!left_out.empty()) remark("not copied: {}", fmt::join(left_out, ", "));
}

}  // namespace

Quantization::Quantization(Command command)
    : command_(std::move(command)),
      policy_(policy_for(command_)),
      source_(command_.source, command_.reading),
      plan_(plan_quantization(source_, policy_, {command_.ignore, command_.dialect})) {
  print_warnings(source_.warnings);
  if (!command_.report.empty()) check_report_path(command_, source_);
  if (!needs_pytorch()) return;
  check_destination(source_, command_.destination, command_.overwrite);
  if (!runs_model()) source_.check_plain_values();  // Loading the model does the same.
  if (runs_model() && source_.has_file("adapter_config.json"))
    fail(
        "{}: expected a model without an adapter to measure, found adapter_config.json: merge it, or move it "
        "away",
        command_.source);
  if (budget() > 0 && !command_.dialect.empty() &&
      std::ranges::count(find_dialect(command_.dialect).formats, Format::fp8) == 0)
    fail("expected a dialect that has fp8 for a budget, found {}", command_.dialect);
}

bool Quantization::needs_pytorch() const {
  return runs_model() || command_.imports() ||
         std::ranges::any_of(plan_.layers,
                             [](const PlannedLayer& layer) { return layer.recipe.has_options(); });
}

bool Quantization::is_unchecked() const {
  return !is_checked_ && !source_.family.is_tested && source_.config.contains("architectures");
}

void Quantization::leave(std::map<std::string, std::string> unsupported) {
  if (!unsupported.empty())
    plan_ = plan_quantization(source_, policy_, {command_.ignore, command_.dialect, std::move(unsupported)});
  is_checked_ = true;
}

void Quantization::finish(const Prepared& prepared, const std::string& shown) const {
  if (is_unchecked()) {
    remark(
        "note: the tests do not cover this type of model, and its class was not at hand to check that nybble "
        "can load the result");
  }
  RewriteOptions options = options_for(command_);
  options.provenance.measurements = prepared.measurements;
  options.release_pages = [&] {
    for (const Checkpoint* file : prepared.files) file->release_pages();
  };
  const RewriteSummary summary = quantize_checkpoint(source_, command_.destination, plan_, prepared, options);
  std::vector<std::string_view> formats;
  for (const Format format : summary.formats) formats.push_back(name(format));
  print_summary(summary, formatted("{}", fmt::join(formats, " and ")),
                shown.empty() ? command_.destination : shown);
  if (!command_.report.empty()) write_report(summary, command_.report);
}

void run(const Command& command) {
  static const std::map<std::string, void (*)(const Command&)> kCommands{
      {"quantize", [](const Command& c) { rewrite(c, quantize_source); }},
      {"convert", [](const Command& c) { rewrite(c, convert); }},
      {"inspect", [](const Command& c) { print_inspection(Checkpoint(c.source, c.reading), c.json); }},
      {"verify", verify_source},
      {"bench", time_layers}};
  if (!kCommands.contains(command.name)) needs_python(command.name);
  kCommands.at(command.name)(command);
}

void prepare_process() {
  std::signal(SIGPIPE, SIG_IGN), std::signal(SIGXFSZ, SIG_IGN);  // The write then fails instead.
  // Or the next file to be opened would take a closed one's number, and be printed into.
  for (int descriptor = 0; descriptor <= 2; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

int run_program(const std::vector<std::string>& arguments) {
  prepare_process();
  try {
    const std::variant<Command, int> parsed = parse(arguments);
    const auto* command = std::get_if<Command>(&parsed);
    if (command == nullptr) return std::get<int>(parsed);
    if (!command->revision.empty() || !command->original_revision.empty())
      needs_python("hub names and their revisions");
    run(*command);
    return 0;
  } catch (const std::exception& error) {
    remark("nybble: {}", error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace nybble::cli
