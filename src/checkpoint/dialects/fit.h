// Whether a dialect holds a layer, and how.
#pragma once

#include "checkpoint/dialects/dialect.h"

namespace nybble {

/// The layer as the dialect stores it, with the data of every part but the codes and their scales. Throws,
/// naming the tensor, if anything would be lost. With `lossy`, an input scale may go and a bias be rounded.
Layer fit(const Layer& layer, const Dialect& dialect, bool lossy = false);

/// The description of the same layer in another format, with no codes or scales yet. Activations that only
/// suit the old format go, which for a stored scale takes `lossy`.
Layer in_format(const Layer& layer, Format format, bool lossy = false);

}  // namespace nybble
