// This folder as one translation unit. Most of a file's time goes into JSON's templates, and this way the
// compiler and clang-tidy instantiate them once.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "checkpoint/dialects/block_fp8.cpp"
#include "checkpoint/dialects/comfyui.cpp"
#include "checkpoint/dialects/common.cpp"
#include "checkpoint/dialects/compressed_tensors.cpp"
#include "checkpoint/dialects/compressed_transforms.cpp"
#include "checkpoint/dialects/gpt_oss.cpp"
#include "checkpoint/dialects/mage_vl.cpp"
#include "checkpoint/dialects/modelopt.cpp"
#include "checkpoint/dialects/nybble.cpp"
#include "checkpoint/dialects/paroquant.cpp"
#include "checkpoint/dialects/quark.cpp"
#include "checkpoint/dialects/s2_pro.cpp"
// NOLINTEND(bugprone-suspicious-include)
