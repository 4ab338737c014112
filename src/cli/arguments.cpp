// Parsing the commands that work on files.
#include <CLI/CLI.hpp>
#include <algorithm>

#include "bench/bench.h"
#include "checkpoint/write/card.h"
#include "cli/cli.h"

namespace nybble::cli {
namespace {

constexpr const char* kProgramFooter = R"(Examples:
  nybble quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-nvfp4 --format nvfp4
  nybble chat smol-nvfp4
  nybble quantize --help)";

constexpr const char* kQuantizeFooter = R"(Examples:
  nybble quantize MODEL out --format nvfp4                        W4A16, in seconds
  nybble quantize MODEL out --format nvfp4 --method calibrated    W4A16, closer to the original
  nybble quantize MODEL out --format nvfp4 --method calibrated --activations nvfp4 --text chats.jsonl    W4A4
  nybble quantize MODEL out --policy budget:5.5                   More bits where they help most

Presets, where W is w4a16 or w4a4. A model with one stack of blocks has only the slow one:
  W_all  W_mlp  W_both_stacks  W_slow_mxfp8_fast  W_mlp_mxfp8_attention  W_down_mxfp8_rest
  W_gate_up_mxfp8_rest  W_gate_up_middle18_mxfp8_rest  W_gate_up_layers3,8-11_mxfp8_rest
  mxfp8_all  mxfp8_slow  mxfp8_slow_mlp  mxfp8_fast)";

constexpr const char* kConvertFooter = R"(Examples:
  nybble convert smol-nvfp4 smol-modelopt --to modelopt    The same codes, in another layout
  nybble convert smol-nvfp4 smol-plain --to bf16)";

/// CLI11 would print the whole range in the help.
CLI::Validator at_least(int least) { return CLI::Range(least, 1 << 30).description(""); }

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

CLI::Validator dialect_or(std::vector<std::string> others = {}) {
  for (const Dialect* dialect : dialects()) others.emplace_back(dialect->name);
  return CLI::IsMember(others, CLI::ignore_case);
}

void add_device(CLI::App* app, Command& c) {
  app->add_option("--device", c.device, "auto takes a GPU if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
}

CLI::App* add_command(CLI::App& program, Command& c, const std::string& name, const std::string& summary,
                      bool writes) {
  CLI::App* app = program.add_subcommand(name, summary);
  app->add_option("SRC", c.source, "A folder, one safetensors file or, with the Python package, a hub name")
      ->required();
  if (writes) {
    app->add_option("DST", c.destination, "A new or empty folder")->required();
    app->add_flag("--overwrite", c.overwrite,
                  "Write into a folder that is in use. Only a checkpoint there is replaced");
  }
  app->add_option("--revision", c.revision, "The branch, tag or commit of a hub name");
  app->add_option("--from", c.reading.dialect, "The dialect of SRC, if its files do not say")
      ->check(accepted_by(find_dialect));
  app->add_option("--nibbles", c.reading.nibbles,
                  "Which half of a byte holds the even column, if not the dialect's")
      ->check(CLI::IsMember({"low", "high"}));
  return app;
}

void add_quantize(CLI::App& program, Command& c) {
  CLI::App* app = add_command(program, c, "quantize",
                              "Quantise the linear layers of a plain or quantised checkpoint", true);
  app->add_option("--format", c.format, "nvfp4, mxfp4, mxfp8, fp8 (a scale per row), fp8_tensor or fp8_block")
      ->check(accepted_by(parse_format));
  app->add_option("--policy", c.policy, "A preset, budget:BITS, or a JSON file of rules");
  app->add_option("--activations", c.activations, "The mode that the checkpoint asks its runtime for")
      ->check(accepted_by(parse_activations));
  app->add_option("--dialect", c.dialect,
                  "The layout to write; by default the most widely read that loses nothing")
      ->transform(dialect_or());
  app->add_option("--method", c.method, "How to round")
      ->check(CLI::IsMember({"rtn", "search", "calibrated", "distilled"}))
      ->capture_default_str();
  app->add_option("--ignore", c.ignore, "Leave modules that match this shell pattern; repeatable")
      ->allow_extra_args(false);
  app->add_option("--report", c.report, "Write each layer's size and error to this JSON file");
  app->add_option(
      "--text", c.text,
      "A text, JSON Lines, JSON or Parquet file to calibrate on; by default the model samples a text");
  app->add_option("--tokens", c.tokens, "How much of the text")->check(at_least(2));
  app->add_option("--context", c.context, "Tokens in a window; by default 512")->check(at_least(2));
  app->add_option("--seed", c.seed, "For sampling a text, and for the order of a file's records")
      ->check(at_least(0));
  add_device(app, c);
  app->add_flag("--trust-remote-code", c.trust_remote_code, "Run the Python code that SRC brings along");
  app->add_option("--rotations", c.rotations, "Use the trained rotations of this ParoQuant checkpoint");
  app->add_option("--scaling-report", c.scaling_report, "Apply one of S2-Pro's activation-scaling reports");
  app->add_option("--learned-rounding", c.learned_rounding, "Apply one of S2-Pro's learned-rounding files");
  app->footer(kQuantizeFooter);
  app->callback([&c] {
    if (c.format.empty() && c.policy.empty()) throw CLI::RequiredError("--format or --policy");
  });
}

void add_convert(CLI::App& program, Command& c) {
  CLI::App* app = add_command(program, c, "convert",
                              "Rewrite a quantised checkpoint in another dialect, or as plain weights", true);
  app->add_option("--to", c.dialect, "A dialect, or the type of plain weights")
      ->required()
      ->transform(dialect_or({"bf16", "f32"}));
  app->add_option("--format", c.format, "Give every layer this format")->check(accepted_by(parse_format));
  app->add_flag("--requantize,--requantise", c.requantize,
                "Round again, or drop, what the dialect cannot hold");
  app->footer(kConvertFooter);
}

void add_inspect(CLI::App& program, Command& c) {
  add_command(program, c, "inspect", "Describe a checkpoint", false)
      ->add_flag("--json", c.json, "Print JSON");
}

void add_verify(CLI::App& program, Command& c) {
  CLI::App* app =
      add_command(program, c, "verify", "Check a checkpoint's structure, checksums and values", false);
  CLI::Option* against =
      app->add_option("--against", c.original, "Also compare each tensor with this checkpoint's");
  app->add_option("--against-revision", c.original_revision, "As --revision, for that checkpoint")
      ->needs(against);
  app->add_flag("--json", c.json, "Print JSON");
}

void add_bench(CLI::App& program, Command& c) {
  CLI::App* app =
      program.add_subcommand("bench", "Time the kernels; on a GPU, beside cuBLAS and the read floor");
  app->add_flag("--json", c.json, "Print JSON");
  add_device(app, c);
  app->add_option("--layers", c.layers, "Default: 4B, and on a GPU 70B too")
      ->delimiter(',')
      ->check(CLI::IsMember({"0.5B", "4B", "7B", "70B"}));
  app->add_option("--formats", c.formats, "Each is FORMAT or FORMAT:ACTIVATIONS")
      ->delimiter(',')
      ->check(accepted_by(bench::parse_subject))
      ->capture_default_str();
  app->add_option("--tokens", c.batches)->delimiter(',')->check(CLI::Range(1, 65536))->capture_default_str();
  app->add_option("--kernel", c.kernel, "Force a kernel")->check(accepted_by(parse_kernel));
}

std::string quoted_for_shell(const std::string& word) {
  if (!word.empty() && !matches("*[!A-Za-z0-9_./:,=+-]*", word)) return word;
  std::string text = "'";
  for (const char c : word) text += c == '\'' ? R"('\'')" : std::string(1, c);
  return text + "'";
}

/// As it was typed, with each path cut down to its name.
std::string published(const std::vector<std::string>& arguments, const Command& c) {
  std::set<std::string> paths{c.destination, c.report, c.text, c.scaling_report, c.learned_rounding};
  for (const std::string& path_or_name : {c.source, c.policy, c.rotations}) {
    if (is_present(path_or_name)) paths.insert(path_or_name);
  }
  paths.erase("");
  std::string line = "nybble";
  for (const std::string& word : arguments) {
    const size_t start = word.starts_with("--") ? word.find('=') + 1 : 0;
    const std::string value = word.substr(start);
    line += " " + quoted_for_shell(paths.contains(value) ? word.substr(0, start) + public_name(value) : word);
  }
  return line;
}

}  // namespace

std::variant<Command, int> parse(const std::vector<std::string>& arguments) {
  CLI::App program("Makes, converts and runs NVFP4, MXFP4, MXFP8 and FP8 checkpoints.", "nybble");
  program.set_version_flag("--version", NYBBLE_VERSION);
  program.require_subcommand(1);
  program.failure_message([](const CLI::App*, const CLI::Error& error) {
    return printable(error.what()) + "\nRun with --help for more information.\n";
  });
  Command command;
  for (const auto add : {add_quantize, add_convert, add_inspect, add_verify, add_bench})
    add(program, command);
  // These are listed here, and parsed in Python.
  for (const auto& [name, summary] : {std::pair{"generate", "Answer a prompt"},
                                      {"chat", "Hold a conversation"},
                                      {"eval", "Measure what a model has lost"},
                                      {"gguf", "Write a checkpoint for llama.cpp"}}) {
    program.add_subcommand(name, formatted("{} (needs the Python package)", summary))
        ->prefix_command()
        ->set_help_flag();
  }
  program.footer(kProgramFooter);

  try {
    program.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 takes them from the back.
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : 2;
  }
  command.name = program.get_subcommands()[0]->get_name();
  command.provenance.command = published(arguments, command);
  return command;
}

}  // namespace nybble::cli
