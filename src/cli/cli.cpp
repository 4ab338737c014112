// Argument parsing. What the commands print is in report.cpp.
#include "cli/cli.h"

#include <CLI/CLI.hpp>
#include <algorithm>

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
    add_bench();
    add_generate();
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
    if (writes) command->add_option("DST", destination_, "A new or empty folder")->required();
    return command;
  }

  Checkpoint open_source() const {
    return Checkpoint(extensions_.resolve_source ? extensions_.resolve_source(source_) : source_);
  }

  void add_quantize() {
    CLI::App* command = add_command("quantize", "Quantise a checkpoint's linear layers", true);
    command
        ->add_option("--format", format_,
                     "nvfp4, mxfp4, mxfp8, fp8 (a scale per row), fp8_tensor or fp8_block")
        ->required()
        ->check(accepted_by(parse_format));
    command->add_option("--dialect", "The layout to write")->check(CLI::IsMember({"compressed-tensors"}));
    command->add_option("--method", "How to round")->check(CLI::IsMember({"rtn"}));
    command->add_option("--ignore", ignore_, "Leave modules that match this shell pattern; repeatable")
        ->allow_extra_args(false);
    command->callback([this] {
      print_summary(
          quantize_checkpoint(open_source(), destination_, parse_format(format_), ignore_, with_progress()),
          format_, destination_);
    });
  }

  void add_convert() {
    CLI::App* command = add_command("convert", "Turn a quantised checkpoint into plain weights", true);
    command->add_option("--to", format_, "The type of the weights")
        ->required()
        ->check(CLI::IsMember({"bf16", "f32"}));
    command->callback([this] {
      const DType dtype = format_ == "f32" ? DType::f32 : DType::bf16;
      print_summary(dequantize_checkpoint(open_source(), destination_, dtype, with_progress()), format_,
                    destination_);
    });
  }

  void add_inspect() {
    CLI::App* command = add_command("inspect", "Describe a checkpoint", false);
    command->add_flag("--json", json_, "Print JSON");
    command->callback([this] { print_inspection(open_source(), json_); });
  }

  void add_bench() {
    CLI::App* command =
        app_.add_subcommand("bench", "Time the kernels; on a GPU, beside cuBLAS and the read floor");
    command->add_flag("--json", json_, "Print JSON");
    add_device(command, device_);
    command->add_option("--layers", layers_, "Default: both on a GPU, 4B on the CPU")
        ->delimiter(',')
        ->check(CLI::IsMember({"4B", "70B"}));
    command->add_option("--formats", formats_)
        ->delimiter(',')
        ->check(accepted_by(parse_format))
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
      for (const std::string& format : formats_) request.formats.push_back(parse_format(format));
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
    command->callback([this] {
      if (!extensions_.generate) {
        throw CLI::ValidationError("generate", "use the `nybble` command that pip installs");
      }
      extensions_.generate(generate_);
    });
  }

  static void add_device(CLI::App* command, std::string& device) {
    command->add_option("--device", device, "auto takes a GPU if there is one")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
  }

  const Extensions& extensions_;
  CLI::App app_{"Makes, converts and runs NVFP4, MXFP4, MXFP8 and FP8 checkpoints.", "nybble"};
  std::string source_, destination_, format_, device_ = "auto", kernel_ = "automatic";
  std::vector<std::string> ignore_, layers_, formats_{"nvfp4", "mxfp4", "mxfp8", "fp8"};
  std::vector<int64_t> tokens_{1, 16};
  bool json_ = false;
  GenerateRequest generate_;
};

}  // namespace

int run(std::vector<std::string> arguments, const Extensions& extensions) {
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
