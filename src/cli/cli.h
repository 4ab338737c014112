// The `nybble` command, as a function: the native program and the Python package both run this.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace nybble {
struct Plan;
struct Prepared;
}  // namespace nybble

namespace nybble::cli {

struct QuantizeRequest {
  std::string source, method = "search", text, device = "auto";
  std::string scaling_report, learned_rounding;
  int tokens = 0;  // Zero suits them to the model.
  double budget = 0;
};

struct GenerateRequest {
  std::string model, prompt;
  std::string device = "auto";
  int max_new_tokens = 128;
  bool raw = false;
};

struct EvalRequest {
  std::string model, original, text, plot;
  std::string device = "auto", activations = "auto";
  int tokens = 8192, context = 512;
  bool by_layer = true, json = false;
};

/// What Python adds. The native program leaves these empty. They report bad input by throwing.
struct Extensions {
  std::function<std::string(const std::string&)> resolve_source;   // A hub name to a local path.
  std::function<Prepared(const QuantizeRequest&, Plan&)> prepare;  // A budget changes the plan's recipes.
  std::function<void(const GenerateRequest&)> generate;
  std::function<void(const EvalRequest&)> evaluate;
};

/// Returns 0 on success, 1 for bad input and 2 for bad usage. `arguments` leaves out the program's name.
int run(std::vector<std::string> arguments, const Extensions& extensions = {});

}  // namespace nybble::cli
