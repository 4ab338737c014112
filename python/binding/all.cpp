// This folder as one translation unit, so that nanobind's templates are instantiated once.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "checkpoint.cpp"
#include "fused.cpp"
#include "layers.cpp"
#include "module.cpp"
#include "quantize.cpp"
#include "tensor.cpp"
// NOLINTEND(bugprone-suspicious-include)
