// Small random checkpoints with every feature that a layer can have. The fuzzer starts from them too.
#pragma once

#include <random>
#include <set>

#include "checkpoint/jobs/convert.h"
#include "checkpoint/write/rewrite.h"

namespace nybble::test {

struct Sample {
  std::string name;
  std::set<std::string_view> dialects;  // Those that hold it without loss.
  std::vector<Layer> layers;
};

std::vector<Sample> samples(uint64_t seed);

/// Random values in any type. Codes are finite, and byte scales lie near 1.
Layer random_layer(std::mt19937_64& rng, const std::string& module, const WeightShape& shape,
                   int64_t experts = 0);

/// Writes the layers, a norm and a config, in our own dialect unless the options name another.
Checkpoint write_layers(const fs::path& folder, const std::vector<Layer>& layers,
                        const RewriteOptions& options = {.dialect = "nybble"});

}  // namespace nybble::test
