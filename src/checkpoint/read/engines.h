// Which engines load a checkpoint and compute it correctly. The rules follow the source of vLLM 0.36 and of
// Transformers 5.17, and take for granted that the engine has the architecture.
#pragma once

#include "checkpoint/layers/contents.h"

namespace nybble {

struct EngineVerdict {
  std::string engine;
  std::string why_not;  // Empty if it does.
  std::string option;   // One that it needs for that.
};

/// A line for those that load it, and one for each that does not.
std::vector<std::string> lines_on(const std::vector<EngineVerdict>& verdicts);

/// Empty for a checkpoint that has no quantised layers.
std::vector<EngineVerdict> engines_for(const Contents& checkpoint);

}  // namespace nybble
