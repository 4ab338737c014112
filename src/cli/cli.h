// The `nybble` command, as a function: the native program and the Python package both run this.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace nybble::cli {

struct GenerateRequest {
  std::string model, prompt;
  std::string device = "auto";
  int max_new_tokens = 128;
  bool raw = false;
};

/// What Python adds. The native program leaves both empty. They report bad input by throwing.
struct Extensions {
  std::function<std::string(const std::string&)> resolve_source;  // A hub name to a local path.
  std::function<void(const GenerateRequest&)> generate;
};

/// Returns 0 on success, 1 for bad input and 2 for bad usage. `arguments` leaves out the program's name.
int run(std::vector<std::string> arguments, const Extensions& extensions = {});

}  // namespace nybble::cli
