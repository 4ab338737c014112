// This folder as one translation unit. Most of a file's time goes into JSON's templates, and this way the
// compiler and clang-tidy instantiate them once.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "checkpoint/checkpoint.cpp"
#include "checkpoint/checksums.cpp"
#include "checkpoint/convert.cpp"
#include "checkpoint/dense.cpp"
#include "checkpoint/dialect.cpp"
#include "checkpoint/files.cpp"
#include "checkpoint/fit.cpp"
#include "checkpoint/json.cpp"
#include "checkpoint/layer.cpp"
#include "checkpoint/output.cpp"
#include "checkpoint/patterns.cpp"
#include "checkpoint/quantize.cpp"
#include "checkpoint/runnable.cpp"
#include "checkpoint/safetensors.cpp"
#include "checkpoint/selection.cpp"
#include "checkpoint/storage.cpp"
#include "checkpoint/verify.cpp"
// NOLINTEND(bugprone-suspicious-include)
