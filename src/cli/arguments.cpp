// Argument parsing. What the commands print is in report.cpp.
#include "cli/cli.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>

#include "checkpoint/jobs/output.h"
#include "checkpoint/jobs/quantize.h"
#include "cli/report.h"
#include "support/fail.h"

namespace nybble::cli {
namespace {

/// A validator out of one of the library's parsers, so that the list of names stands in one place.
template <class Parse>
CLI::Validator accepted_by(Parse parse) {
  return {[parse](const std::string& text) -> std::string {
            try {
              parse(text);
              return "";
            } catch (const Error& error) {
              return error.what();
            }
          },
          ""};
}

class Program {
 public:
  explicit Program(const Extensions& extensions) : extensions_(extensions) {
    app_.set_version_flag("--version", NYBBLE_VERSION);
    app_.require_subcommand(1);
    add_quantize();
    add_convert();
    add_inspect();
    add_verify();
    add_bench();
    add_generate();
    add_eval();
  }

  int run(std::vector<std::string> arguments) {
    std::ranges::reverse(arguments);  // CLI11 takes them from the back.
    try {
      app_.parse(arguments);
      return 0;
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
  }

 private:
  CLI::App* add_command(const std::string& name, const std::string& summary, bool writes) {
    CLI::App* command = app_.add_subcommand(name, summary);
    command->add_option("SRC", source_, "A folder or one safetensors file")->required();
    if (writes) {
      command->add_option("DST", destination_, "A new or empty folder")->required();
      command->add_flag("--overwrite", rewrite_.overwrite, "Replace a checkpoint at DST");
    }
    command->add_option("--from", reading_.dialect, "The dialect of SRC, if its files do not say")
        ->check(accepted_by(find_dialect));
    command
        ->add_option("--nibbles", reading_.nibbles,
                     "Which half of a byte holds the even column, if not the dialect's")
        ->check(CLI::IsMember({"low", "high"}));
    return command;
  }

  Checkpoint open(const std::string& source, const ReadOptions& options = {}) const {
    return Checkpoint(extensions_.resolve_source ? extensions_.resolve_source(source) : source, options);
  }

  Checkpoint open_source() const { return open(source_, reading_); }

  static std::vector<std::string> dialect_names(std::vector<std::string> others = {}) {
    for (const Dialect* dialect : dialects()) others.emplace_back(dialect->name);
    return others;
  }

  void add_quantize() {
    CLI::App* command = add_command("quantize", "Quantise a checkpoint's linear layers", true);
    command
        ->add_option("--format", format_,
                     "nvfp4, mxfp4, mxfp8, fp8 (a scale per row), fp8_tensor or fp8_block")
        ->check(accepted_by(parse_format));
    command->add_option("--policy", policy_, "A preset, budget:BITS, or a JSON file of rules");
    command->add_option("--activations", activations_, "The mode that the checkpoint asks its runtime for")
        ->check(accepted_by(parse_activations));
    command
        ->add_option("--dialect", rewrite_.dialect,
                     "The layout to write; by default compressed-tensors, unless that would lose something")
        ->check(CLI::IsMember(dialect_names()));
    command->add_option("--method", quantize_.method, "How to round")
        ->check(CLI::IsMember({"rtn", "search", "calibrated"}))
        ->capture_default_str();
    command->add_option("--ignore", ignore_, "Leave modules that match this shell pattern; repeatable")
        ->allow_extra_args(false);
    command->add_option("--report", report_, "Write each layer's size and error to this JSON file");
    command->add_option("--text", quantize_.text,
                        "A UTF-8 file to calibrate on; by default the model samples a text");
    command->add_option("--tokens", quantize_.tokens, "How much of the text")->check(CLI::Range(2, 1 << 30));
    add_device(command, quantize_.device);
    command->add_option("--scaling-report", quantize_.scaling_report,
                        "Apply one of S2-Pro's activation-scaling reports");
    command->add_option("--learned-rounding", quantize_.learned_rounding,
                        "Apply one of S2-Pro's learned-rounding files");
    command->callback([this, command] {
      if (command->count("--dialect") == 0) rewrite_.dialect.clear();
      quantize();
    });
  }

  void quantize() {
    if (format_.empty() && policy_.empty()) throw CLI::RequiredError("--format or --policy");
    Recipe defaults{format_.empty() ? Format::nvfp4 : parse_format(format_)};
    if (!activations_.empty()) defaults.activations = parse_activations(activations_);
    const Policy policy = policy_.empty() ? Policy(defaults) : Policy::load(policy_, defaults);
    QuantizeRequest request = quantize_;
    request.budget = policy.budget();
    const bool runs_model = request.method == "calibrated" || request.budget > 0;
    if (!runs_model && (!request.text.empty() || request.tokens > 0))
      throw CLI::ValidationError("--text and --tokens", "only --method calibrated and a budget read a text");
    const bool reads_files = !request.scaling_report.empty() || !request.learned_rounding.empty();
    if (runs_model && reads_files)
      throw CLI::ValidationError("--scaling-report and --learned-rounding",
                                 "they take the place of calibration and a budget");

    const Checkpoint source = open_source();
    Plan plan = plan_quantization(source, policy, ignore_, rewrite_.dialect);
    rewrite_.search = request.method != "rtn", rewrite_.reports = !report_.empty();
    if (rewrite_.reports) check_report_path();
    Prepared prepared;
    if (runs_model || reads_files || std::ranges::any_of(plan.layers, [](const PlannedLayer& layer) {
          return layer.recipe.has_options();
        })) {
      if (!extensions_.prepare) {
        throw CLI::ValidationError("calibration, budgets, options and S2-Pro's files",
                                   "use the `nybble` command that pip installs");
      }
      std::ignore = Output(source, destination_, nullptr, rewrite_);  // It refuses now, not in an hour.
      if (request.budget > 0 && !rewrite_.dialect.empty() &&
          std::ranges::count(find_dialect(rewrite_.dialect).formats, Format::fp8) == 0)
        fail("expected a dialect that has fp8 for a budget, found {}", rewrite_.dialect);
      request.source = source.path;
      prepared = extensions_.prepare(request, plan);
    }
    const RewriteSummary summary = quantize_checkpoint(source, destination_, plan, prepared, rewrite_);
    std::vector<std::string_view> formats;
    for (const Format format : summary.formats) formats.push_back(name(format));
    print_summary(summary, formatted("{}", fmt::join(formats, " and ")), destination_);
    if (rewrite_.reports) write_report(summary, report_);
  }

  /// The report may go into the new checkpoint's folder.
  void check_report_path() const {
    const fs::path folder = fs::absolute(report_).parent_path();
    const bool in_destination =
        fs::weakly_canonical(folder / "") == fs::weakly_canonical(fs::absolute(destination_) / "");
    if (fs::is_directory(report_) || !(in_destination || fs::is_directory(folder)))
      fail("{}: expected a file in a folder that exists for the report", report_);
  }

  void add_convert() {
    CLI::App* command = add_command(
        "convert", "Rewrite a quantised checkpoint in another dialect, or as plain weights", true);
    command->add_option("--to", rewrite_.dialect, "A dialect, or the type of plain weights")
        ->required()
        ->check(CLI::IsMember(dialect_names({"bf16", "f32"})));
    command->add_option("--format", format_, "Give every layer this format")
        ->check(accepted_by(parse_format));
    command->add_flag("--requantize,--requantise", conversion_.requantize,
                      "Round again, or drop, what the dialect cannot hold");
    command->callback([this] { convert(); });
  }

  void convert() {
    const std::string& target = rewrite_.dialect;
    const bool plain = target == "bf16" || target == "f32";
    if (plain && !format_.empty()) throw CLI::ValidationError("--format", "plain weights have none");
    if (!format_.empty()) conversion_.format = parse_format(format_);
    const Checkpoint source = open_source();
    print_warnings(source.warnings);
    if (plain) {
      return print_summary(
          dequantize_checkpoint(source, destination_, target == "f32" ? DType::f32 : DType::bf16, rewrite_),
          target, destination_);
    }
    const RewriteSummary summary = convert_checkpoint(source, destination_, conversion_, rewrite_);
    print_warnings(suspicions(Checkpoint(destination_)));
    print_summary(summary, target, destination_);
  }

  void add_inspect() {
    CLI::App* command = add_command("inspect", "Describe a checkpoint", false);
    command->add_flag("--json", json_, "Print JSON");
    command->callback([this] { print_inspection(open_source(), json_); });
  }

  void add_verify() {
    CLI::App* command = add_command("verify", "Check a checkpoint's structure, checksums and values", false);
    command->add_option("--against", original_, "Also compare each layer with this checkpoint's");
    command->add_flag("--json", json_, "Print JSON");
    command->callback([this] {
      const Checkpoint source = open_source();
      const std::optional<Checkpoint> original =
          original_.empty() ? std::nullopt : std::optional(open(original_));
      const Verdict verdict = verify(source, original ? &*original : nullptr, rewrite_);
      print_verdict(source, verdict, json_);
      if (!verdict.faults.empty()) fail("{}: expected no fault, found {}", source_, verdict.faults.size());
    });
  }

  void add_bench() {
    CLI::App* command =
        app_.add_subcommand("bench", "Time the kernels; on a GPU, beside cuBLAS and the read floor");
    command->add_flag("--json", json_, "Print JSON");
    add_device(command, device_);
    command->add_option("--layers", layers_, "Default: 4B, and on a GPU 70B too")
        ->delimiter(',')
        ->check(CLI::IsMember({"0.5B", "4B", "7B", "70B"}));
    command->add_option("--formats", formats_, "Each is FORMAT or FORMAT:ACTIVATIONS")
        ->delimiter(',')
        ->check(accepted_by(bench::parse_subject))
        ->capture_default_str();
    command->add_option("--tokens", tokens_)
        ->delimiter(',')
        ->check(CLI::Range(1, 65536))
        ->capture_default_str();
    command->add_option("--kernel", kernel_, "Force a kernel")->check(accepted_by(parse_kernel));
    command->callback([this] { bench(); });
  }

  void bench() {
    const bool gpu = device_ == "cuda" || (device_ == "auto" && cuda_device_count() > 0);
    if (layers_.empty()) {
      layers_ = gpu ? std::vector<std::string>{"4B", "70B"} : std::vector<std::string>{"4B"};
    }
    std::vector<bench::Request> requests;
    for (const bench::Layer& layer : bench::kLayers) {
      if (std::ranges::count(layers_, layer.name) == 0) continue;
      bench::Request& request =
          requests.emplace_back(bench::Request{layer, {}, tokens_, parse_kernel(kernel_)});
      for (const std::string& format : formats_) request.subjects.push_back(bench::parse_subject(format));
    }
    print_bench(requests, gpu ? Device::cuda() : Device::cpu(), json_);
  }

  void add_generate() {
    CLI::App* command = app_.add_subcommand("generate", "Answer a prompt (needs the Python package)");
    command->add_option("MODEL", generate_.model, "A folder or a hub name")->required();
    command->add_option("PROMPT", generate_.prompt)->required();
    add_device(command, generate_.device);
    command->add_option("--max-new-tokens", generate_.max_new_tokens)
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
    command->add_flag("--raw", generate_.raw, "Continue the prompt as it is, without the chat template");
    command->callback([this] { in_python("generate", extensions_.generate, generate_); });
  }

  void add_eval() {
    CLI::App* command =
        app_.add_subcommand("eval", "Measure what a model has lost (needs the Python package)");
    command->add_option("MODEL", eval_.model, "A folder or a hub name")->required();
    command->add_option("--against", eval_.original, "The model that it was made from")->required();
    command->add_option("--text", eval_.text, "A UTF-8 file; by default the original samples a text");
    const CLI::Range two_or_more(2, 1 << 30);
    command->add_option("--tokens", eval_.tokens, "How much of the text")
        ->check(two_or_more)
        ->capture_default_str();
    command->add_option("--context", eval_.context, "Tokens in a window")
        ->check(two_or_more)
        ->capture_default_str();
    command->add_option("--activations", eval_.activations, "A mode of activations, or checkpoint")
        ->check(accepted_by([](const std::string& mode) {
          if (mode != "checkpoint") std::ignore = parse_activations(mode);
        }))
        ->capture_default_str();
    add_device(command, eval_.device);
    CLI::Option* totals =
        command->add_flag("!--no-layers", eval_.by_layer, "Only the totals, with no backward passes");
    command->add_option("--plot", eval_.plot, "Draw the layers' shares in this .svg, .png or .pdf")
        ->excludes(totals);
    command->add_flag("--json", eval_.json, "Print JSON");
    command->callback([this] { in_python("eval", extensions_.evaluate, eval_); });
  }

  template <class Request>
  static void in_python(const char* name, const std::function<void(const Request&)>& command,
                        const Request& request) {
    if (!command) throw CLI::ValidationError(name, "use the `nybble` command that pip installs");
    command(request);
  }

  static void add_device(CLI::App* command, std::string& device) {
    command->add_option("--device", device, "auto takes a GPU if there is one")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
  }

  const Extensions& extensions_;
  CLI::App app_{"Makes, converts and runs NVFP4, MXFP4, MXFP8 and FP8 checkpoints.", "nybble"};
  std::string source_, destination_, original_, format_, device_ = "auto", kernel_ = "automatic";
  std::string policy_, activations_, report_;
  std::vector<std::string> ignore_, layers_, formats_{"nvfp4", "mxfp4", "mxfp8", "fp8"};
  std::vector<int64_t> tokens_{1, 16};
  bool json_ = false;
  ReadOptions reading_;
  RewriteOptions rewrite_{.progress = progress_on_stderr()};
  Conversion conversion_;
  QuantizeRequest quantize_;
  GenerateRequest generate_;
  EvalRequest eval_;
};

}  // namespace

int run(std::vector<std::string> arguments, const Extensions& extensions) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, like a full disk.
  try {
    const int status = Program(extensions).run(std::move(arguments));
    if (std::fflush(stdout) != 0) fail("cannot write to standard output");
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "nybble: %s\n", error.what());
    return 1;
  }
}

}  // namespace nybble::cli
