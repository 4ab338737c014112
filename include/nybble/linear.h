// y = x W^T + bias on packed weights: products of the stored values, summed in F32, rounded once.
#pragma once

#include <span>

#include "nybble/weight.h"

namespace nybble {

enum class Kernel : uint8_t {
  automatic,
  cpu_portable,
  cpu_avx2,
  cpu_avx512,
  decode_sm80,      ///< Tensor cores, 16 tokens a launch; any GPU from sm_80 on.
  decode_sm90,      ///< The same with bulk copies, clusters and programmatic dependent launch.
  expand_cublaslt,  ///< Expands pieces of the weight into the workspace and multiplies with cuBLASLt.
  prefill_sm90,     ///< wgmma on weights that are expanded in registers; any number of tokens.
};

std::string_view name(Kernel kernel);
Kernel parse_kernel(std::string_view name);

/// How the input is quantised before the product. Every mode but `automatic` loses precision.
enum class Activations : uint8_t {
  automatic,       ///< Not at all.
  fp8,             ///< E4M3, a scale per token.
  fp8_tensor,      ///< E4M3, one scale.
  fp8_block,       ///< E4M3, a scale per 128 channels.
  fp8_block_e8m0,  ///< The same, with scales that are powers of two.
  mxfp8,
  mxfp4,
  nvfp4,
};

std::string_view name(Activations activations);  ///< `automatic` is spelled "auto".
Activations parse_activations(std::string_view name);

struct ActivationOptions {
  Activations mode = Activations::automatic;
  /// For `nvfp4` and `fp8_tensor`: the tensor scale, which multiplies. Zero fits it to the whole input, so
  /// that a token's result depends on its batch.
  float scale = 0;
  int64_t exact_tokens = 0;  ///< A call with this many tokens or fewer is not quantised.
};

struct LinearArgs {
  /// On Hopper the kernel starts to read the weight while the stream's previous kernel is still running,
  /// so that kernel must not be the one that writes it. pack() and memory copies are safe.
  PackedWeight weight;
  Matrix x;         ///< [tokens, weight cols]: BF16 or F16; on the CPU also F32.
  MutableMatrix y;  ///< [tokens, weight rows], in the type of `x`.
  Matrix bias{};    ///< [1, weight rows] in any type, or left empty.
  Device device{};
  Kernel kernel = Kernel::automatic;  ///< Forcing one that cannot run the call is an error.
  ActivationOptions activations{};
  bool batch_invariant = false;  ///< A token then gets the same bits in any batch, at some cost in speed.
};

struct LinearPlan {
  Kernel kernel;
  size_t workspace_bytes;
};

/// Checks shapes and types, and says how linear() would run. It looks at no data.
LinearPlan plan_linear(const LinearArgs& args);

/// `workspace` is device memory of at least the planned size, with any contents and alignment. On a GPU the
/// call only enqueues work, and can be captured in a graph. The same input gives the same bits on every run.
void linear(const LinearArgs& args, std::span<std::byte> workspace = {});

}  // namespace nybble
