#include "formats/names.h"

#include <algorithm>
#include <cctype>

#include "support/fail.h"

namespace nybble {
namespace {

template <class Enum>
struct Spelling {
  Enum value;
  std::string_view name;
};

constexpr Spelling<DType> kDTypes[] = {{DType::f32, "f32"}, {DType::f16, "f16"}, {DType::bf16, "bf16"}};
constexpr Spelling<Format> kFormats[] = {
    {Format::nvfp4, "nvfp4"}, {Format::mxfp4, "mxfp4"},           {Format::mxfp8, "mxfp8"},
    {Format::fp8, "fp8"},     {Format::fp8_tensor, "fp8_tensor"}, {Format::fp8_block, "fp8_block"}};
constexpr Spelling<Kernel> kKernels[] = {{Kernel::automatic, "automatic"},
                                         {Kernel::cpu_portable, "cpu_portable"},
                                         {Kernel::cpu_avx2, "cpu_avx2"},
                                         {Kernel::cpu_avx512, "cpu_avx512"},
                                         {Kernel::decode_sm80, "decode_sm80"},
                                         {Kernel::decode_sm90, "decode_sm90"},
                                         {Kernel::expand_cublaslt, "expand_cublaslt"},
                                         {Kernel::prefill_sm90, "prefill_sm90"},
                                         {Kernel::prefill_sm80, "prefill_sm80"},
                                         {Kernel::prefill_fp8, "prefill_fp8"},
                                         {Kernel::native_cublaslt, "native_cublaslt"},
                                         {Kernel::cpu_amx, "cpu_amx"},
                                         {Kernel::cpu_neon, "cpu_neon"}};
constexpr Spelling<Activations> kActivations[] = {{Activations::automatic, "auto"},
                                                  {Activations::fp8, "fp8"},
                                                  {Activations::fp8_tensor, "fp8_tensor"},
                                                  {Activations::fp8_block, "fp8_block"},
                                                  {Activations::fp8_block_e8m0, "fp8_block_e8m0"},
                                                  {Activations::mxfp8, "mxfp8"},
                                                  {Activations::mxfp4, "mxfp4"},
                                                  {Activations::nvfp4, "nvfp4"},
                                                  {Activations::w8a8, "w8a8"},
                                                  {Activations::int8, "int8"}};
constexpr Spelling<NormStyle> kNormStyles[] = {
    {NormStyle::llama, "llama"}, {NormStyle::torch, "torch"}, {NormStyle::gemma, "gemma"}};
constexpr Spelling<ProducerKind> kProducerKinds[] = {{ProducerKind::none, "none"},
                                                     {ProducerKind::add, "add"},
                                                     {ProducerKind::rms_norm, "rms_norm"},
                                                     {ProducerKind::silu_product, "silu_product"},
                                                     {ProducerKind::sigmoid_gate, "sigmoid_gate"},
                                                     {ProducerKind::gated_norm, "gated_norm"},
                                                     {ProducerKind::gelu_product, "gelu_product"}};
constexpr Spelling<GateFunction> kGateFunctions[] = {{GateFunction::silu, "silu"},
                                                     {GateFunction::gelu, "gelu"},
                                                     {GateFunction::gelu_tanh, "gelu_tanh"},
                                                     {GateFunction::relu2, "relu2"}};

template <class Enum, size_t kCount>
std::string_view name_in(const Spelling<Enum> (&table)[kCount], Enum value, const char* what) {
  const auto* found = std::ranges::find(table, value, &Spelling<Enum>::value);
  if (found == std::end(table))
    fail("expected a {} from 0 to {}, found {}", what, kCount - 1, static_cast<int>(value));
  return found->name;
}

template <class Enum, size_t kCount>
Enum parse_in(const Spelling<Enum> (&table)[kCount], std::string_view text, const char* what) {
  const auto in_any_case = [&](const Spelling<Enum>& spelling) {
    return std::ranges::equal(text, spelling.name, {}, [](unsigned char c) { return std::tolower(c); });
  };
  const auto* found = std::ranges::find_if(table, in_any_case);
  if (found != std::end(table)) return found->value;
  std::vector<std::string_view> names;
  for (const Spelling<Enum>& spelling : table) names.push_back(spelling.name);
  fail("expected a {} out of {}; found '{}'", what, fmt::join(names, ", "), text);
}

}  // namespace

std::string_view name(DType dtype) { return name_in(kDTypes, dtype, "dtype"); }
std::string_view name(Format format) { return name_in(kFormats, format, "format"); }
std::string_view name(Kernel kernel) { return name_in(kKernels, kernel, "kernel"); }
std::string_view name(Activations activations) { return name_in(kActivations, activations, "mode"); }

Format parse_format(std::string_view name) { return parse_in(kFormats, name, "format"); }
Kernel parse_kernel(std::string_view name) { return parse_in(kKernels, name, "kernel"); }
Activations parse_activations(std::string_view name) {
  return parse_in(kActivations, name, "mode of activations");
}
NormStyle parse_norm_style(std::string_view name) { return parse_in(kNormStyles, name, "style of norm"); }
ProducerKind parse_producer_kind(std::string_view name) { return parse_in(kProducerKinds, name, "producer"); }
GateFunction parse_gate_function(std::string_view name) {
  return parse_in(kGateFunctions, name, "gating function");
}

}  // namespace nybble
