// A signature is the bytes of all that decides a call's launches. A graph is replayed only while it holds.
#pragma once

#include <string>

#include "nybble/fused.h"

namespace nybble::python {

/// Structs go field by field, since their padding could hold anything.
template <class T>
void sign(std::string& signature, const T& value);

template <class... T>
  requires(sizeof...(T) > 1)
void sign(std::string& signature, const T&... values) {
  (sign(signature, values), ...);
}

template <class T>
void sign(std::string& signature, const T& value) {
  if constexpr (std::is_same_v<T, Projection>) {
    const auto& [weight, dense, bias, activations, transform, down, up, output_transform] = value;
    sign(signature, weight, dense, bias, activations, transform, down, up, output_transform);
  } else if constexpr (std::is_same_v<T, Matrix> || std::is_same_v<T, Transform>) {
    const auto& [a, b, c, d, e] = value;
    sign(signature, a, b, c, d, e);
  } else if constexpr (std::is_class_v<T>) {  // A packed weight, its shape, or options for activations.
    const auto& [a, b, c] = value;
    sign(signature, a, b, c);
  } else {
    signature.append(reinterpret_cast<const char*>(&value), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  }
}

}  // namespace nybble::python
