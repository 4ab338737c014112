// The spelling of each public enum, in the order of its values.
#include <algorithm>
#include <array>

#include "nybble/linear.h"
#include "support/fail.h"

namespace nybble {
namespace {

using namespace std::string_view_literals;

constexpr std::array kDTypes{"f32"sv, "f16"sv, "bf16"sv};
constexpr std::array kFormats{"nvfp4"sv, "mxfp4"sv, "mxfp8"sv, "fp8"sv, "fp8_tensor"sv, "fp8_block"sv};
constexpr std::array kKernels{"automatic"sv,    "cpu_portable"sv, "cpu_avx2"sv,        "cpu_avx512"sv,
                              "decode_sm80"sv,  "decode_sm90"sv,  "expand_cublaslt"sv, "prefill_sm90"sv,
                              "prefill_sm80"sv, "prefill_fp8"sv,  "native_cublaslt"sv};
constexpr std::array kActivations{"auto"sv,  "fp8"sv,   "fp8_tensor"sv, "fp8_block"sv, "fp8_block_e8m0"sv,
                                  "mxfp8"sv, "mxfp4"sv, "nvfp4"sv,      "w8a8"sv,      "int8"sv};

template <class Enum>
std::string_view name_in(std::span<const std::string_view> names, Enum value, const char* what) {
  const auto index = static_cast<size_t>(value);
  if (index >= names.size()) fail("expected a {} from 0 to {}, found {}", what, names.size() - 1, index);
  return names[index];
}

template <class Enum>
Enum parse(std::span<const std::string_view> names, std::string_view text, const char* what) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) fail("expected a {} out of {}; found '{}'", what, fmt::join(names, ", "), text);
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view name(DType dtype) { return name_in(kDTypes, dtype, "dtype"); }
std::string_view name(Format format) { return name_in(kFormats, format, "format"); }
std::string_view name(Kernel kernel) { return name_in(kKernels, kernel, "kernel"); }
std::string_view name(Activations activations) { return name_in(kActivations, activations, "mode"); }
Activations parse_activations(std::string_view name) {
  return parse<Activations>(kActivations, name, "mode of activations");
}
Format parse_format(std::string_view name) { return parse<Format>(kFormats, name, "format"); }
Kernel parse_kernel(std::string_view name) { return parse<Kernel>(kKernels, name, "kernel"); }

}  // namespace nybble
