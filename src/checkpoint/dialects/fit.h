// Whether a dialect holds a layer, and how.
#pragma once

#include "checkpoint/dialects/dialect.h"

namespace nybble {

/// The layer as the dialect stores it, with the data of every part but the codes and their scales. It is
/// refused, naming the tensor, if anything would be lost. With `lossy`, an input scale may go and a bias be
/// rounded.
Fit fit(const Layer& layer, const Dialect& dialect, bool lossy = false);

/// The same for the layer in another format, with no codes or scales yet. Activations that only suit the old
/// format go, which for a stored scale takes `lossy`.
Fit fit_in_format(const Layer& layer, Format format, const Dialect& dialect, bool lossy);

/// Whether a layer that was read from this dialect can stand for so many rows. Some dialects pad them.
bool holds_rows(const Layer& layer, int64_t rows, const Dialect& dialect);

/// Whether its activations have a tensor scale that the dialect stores, and that is missing or of no use.
bool lacks_input_scale(const Layer& layer, const Dialect& dialect);

/// For a layer that is being quantised. In a dialect that has no place for `fp8_tensor`, the same weight is
/// `fp8` with equal scales. Throws if it is refused.
Layer fit_new(Layer layer, const Dialect& dialect);

/// Gives experts the form that the dialect has for them. `plain` has the biases of stacks.
void arrange_experts(std::vector<Layer>& layers, TensorMap& plain, const Dialect& dialect,
                     const Family& family);

/// Transformers leaves FP8's scales in their stored type in some models, and then computes in that type. So
/// they take the type of a BF16 model wherever they are exact in it, as nybble's own always are.
void choose_scale_type(Layer& layer, const Json& config);

}  // namespace nybble
