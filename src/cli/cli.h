// The commands that work on files. The native program runs them as they are parsed. The Python one first
// turns hub names into paths, and does the part of `quantize` that needs PyTorch.
#pragma once

#include <variant>

#include "checkpoint/jobs/quantize.h"

namespace nybble::cli {

/// The arguments of any command, as typed. Those that it does not have keep these values.
struct Command {
  std::string name, source, revision, destination;
  ReadOptions reading;
  bool overwrite = false, json = false;
  std::string format, dialect, device = "auto";
  Provenance provenance;

  // quantize
  std::string policy, activations, method = "search", report, text, scaling_report, learned_rounding,
                                   rotations;
  bool trust_remote_code = false;
  std::vector<std::string> ignore;
  int tokens = 0, context = 0, seed = 0;  // Zero suits the first two to the model.

  bool requantize = false;                  // convert
  std::string original, original_revision;  // verify

  // bench
  std::vector<std::string> layers, formats{"nvfp4", "mxfp4", "mxfp8", "fp8"};
  std::vector<int64_t> batches{1, 16};
  std::string kernel = "automatic";

  bool imports() const { return !scaling_report.empty() || !learned_rounding.empty() || !rotations.empty(); }
  bool calibrates() const { return method == "calibrated" || method == "distilled"; }
};

/// For arguments that do not go together, which is exit code 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// `arguments` leaves out the program's name. After help or bad usage, which it prints, the result is the
/// exit code.
std::variant<Command, int> parse(const std::vector<std::string>& arguments);

/// `quantize` in two steps, so that a caller can do its own part of the plan in between.
class Quantization {
 public:
  /// It refuses all that it can before any work is done.
  explicit Quantization(Command command);

  const Checkpoint& source() const { return source_; }
  const Plan& plan() const { return plan_; }
  double budget() const { return policy_.budget(); }
  bool runs_model() const { return command_.calibrates() || budget() > 0; }
  bool needs_pytorch() const;

  /// Whether only the model's own class can tell which layers nybble would load packed.
  bool is_unchecked() const;

  /// Plans again with what the class has told: why it cannot run some modules packed.
  void leave(std::map<std::string, std::string> unsupported);

  /// The summary calls the result `shown`, if that is given.
  void finish(const Prepared& prepared, const std::string& shown = "") const;

 private:
  Command command_;
  Policy policy_;
  Checkpoint source_;
  Plan plan_;
  bool is_checked_ = false;
};

/// Throws for bad input.
void run(const Command& command);

/// Keeps a closed stdout or stderr, and a limit on file sizes, from ending the process.
void prepare_process();

/// The native program. Returns 0 on success, 1 for bad input and 2 for bad usage.
int run_program(const std::vector<std::string>& arguments);

}  // namespace nybble::cli
