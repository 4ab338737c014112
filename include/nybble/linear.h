// y = x W^T + bias on packed weights: products of the stored values, summed in F32, rounded once.
#pragma once

#include <optional>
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
  prefill_sm80,     ///< The same with mma.sync; any GPU from sm_80 on.
  prefill_fp8,      ///< Hopper's FP8 wgmma, for the modes of activations that have E4M3 elements.
  native_cublaslt,  ///< Blackwell's block-scaled products. It has not run there, so it is only used by name.
  cpu_neon,         ///< Arm processors that have dot products.
  cpu_amx,          ///< `cpu_avx512`, with AMX for more than a few tokens in BF16 or `int8`.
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
  w8a8,  ///< For NVFP4 weights: as `fp8`, and the weight is rounded to E4M3 too, so that FP8 tensor cores can
         ///< take it.
  int8,  ///< On the CPU only: bytes, with a power of two per 32 channels. FP4 weights then use integer
         ///< products.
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

/// An input that is quantised once for several layers. Its layout depends on the device and the release.
struct QuantizedInput {
  Activations mode = Activations::automatic;
  float scale = 0;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  const void* data = nullptr;
};

size_t quantized_input_bytes(const Matrix& x, Activations mode, const Device& device = {});

/// Fills `buffer` (256-byte aligned). `exact_tokens` is left to each layer. On a GPU the call only enqueues
/// work, and can be captured in a graph.
[[nodiscard]] QuantizedInput quantize_input(const Matrix& x, const ActivationOptions& options, void* buffer,
                                            const Device& device = {});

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
  /// If given, it stands for `x` quantised by `activations`. The data of `x` is then read only by a call of
  /// up to `exact_tokens`.
  QuantizedInput quantized{};
};

/// On the CPU, each token of a call with up to so many gets the sums that it would get alone.
constexpr int kFewCpuTokens = 8;

struct LinearPlan {
  Kernel kernel;
  size_t workspace_bytes;
};

/// Checks shapes and types, and says how linear() would run. It looks at no data, and does nothing on the
/// device.
LinearPlan plan_linear(const LinearArgs& args);

/// `workspace` is device memory of at least the planned size, with any contents and alignment. On a GPU the
/// call only enqueues work, and can be captured in a graph. The same input gives the same bits on every run.
void linear(const LinearArgs& args, std::span<std::byte> workspace = {});

/// The norm of an error over that of the result.
struct LinearError {
  double kernel;  ///< Against the FP64 product of the operands as the mode rounds them.
  double total;   ///< Against that of the stored weight and the input as given.
};

/// Compares the output of a call that was just made with the reference, on a sample of tokens and rows. Empty
/// if it cannot: while a graph is captured, or if every token is zero or not finite. It waits for the stream.
std::optional<LinearError> check_linear(const LinearArgs& args);

}  // namespace nybble
