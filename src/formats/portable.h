// Small helpers for code that is compiled for both the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined, so that a copy compiled for AVX-512 can never be the one that the linker keeps.
#ifdef __CUDACC__
#define NYBBLE_HD __host__ __device__ __forceinline__
#else
#define NYBBLE_HD inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define NYBBLE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define NYBBLE_UNROLL
#else
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")
#endif

#ifdef __CUDA_ARCH__
#define NYBBLE_NO_UNROLL _Pragma("unroll 1")
#else
#define NYBBLE_NO_UNROLL
#endif

// GCC would unroll a short loop before it tries to vectorise it, and then fail to.
#if defined(__CUDACC__) || defined(__clang__)
#define NYBBLE_VECTOR_LOOP
#else
#define NYBBLE_VECTOR_LOOP _Pragma("GCC unroll 1")
#endif

namespace nybble {

template <class T>
NYBBLE_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NYBBLE_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
NYBBLE_HD constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
NYBBLE_HD constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

/// Element `index` of an array that may be misaligned, as tensors in a mapped file can be.
template <class T>
NYBBLE_HD T load(const void* array, int64_t index = 0) {
  T value;
  memcpy(&value, static_cast<const char*>(array) + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
NYBBLE_HD void store(void* array, int64_t index, T value) {
  memcpy(static_cast<char*>(array) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

NYBBLE_HD uint32_t bits_of(float value) { return load<uint32_t>(&value); }
NYBBLE_HD float float_of(uint32_t bits) { return load<float>(&bits); }

/// 2^exponent, for exponents from -126 to 127.
NYBBLE_HD float pow2(int exponent) { return float_of(static_cast<uint32_t>(exponent + 127) << 23); }

}  // namespace nybble
