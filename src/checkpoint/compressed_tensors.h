// The compressed-tensors dialect. docs/checkpoints.md lists its tensors.
#pragma once

#include "checkpoint/checkpoint.h"

namespace nybble::compressed_tensors {

constexpr const char* kName = "compressed-tensors";

/// Moves the quantised layers out of `tensors`. The tensors decide each layer's format; the config is only
/// checked for features that would change what they mean.
std::vector<Layer> take_layers(const Json& quantization_config, TensorMap& tensors);

std::vector<TensorSpec> specs(const std::string& module, const WeightShape& shape);

/// Appends the next rows of a layer. A tensor scale is written with the `first` of them.
void append(SafetensorsWriter& writer, const std::string& module, const Weight& rows, bool first);

/// A weight-only config for every Linear but the `ignored`.
Json quantization_config(Format format, const std::vector<std::string>& ignored);

}  // namespace nybble::compressed_tensors
