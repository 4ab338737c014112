// A pass is a small struct whose operator()(row, piece) does one independent piece of a load-time job. The
// same struct runs in an OpenMP loop or as a CUDA grid, which is why both devices write the same bytes.
#pragma once

#include "formats/elements.h"

namespace nybble {

NYBBLE_HD void raise_to(uint64_t* target, uint64_t value) {
#ifdef __CUDA_ARCH__
  if (value > *target) atomicMax(reinterpret_cast<unsigned long long*>(target), value);
#else
  uint64_t seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (value > seen &&
         !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

/// Between any two types. A single row is repeated. A piece is an element.
struct CopyPass {
  Matrix in;
  MutableMatrix out;

  NYBBLE_HD void operator()(int64_t token, int64_t col) const {
    float value = 0;
    read_floats(in, in.rows > 1 ? token : 0, col, 1, &value);
    write_floats(out, token, col, 1, &value);
  }
};

enum class Fault : uint8_t { none, source_value, nan_code, block_scale, row_scale, scale_spread, overflow };

/// What a pass tells the host. It starts as zeros.
struct PassReport {
  uint64_t
      first_fault;   // The complement of (row, col, fault), so that the largest is the first in the matrix.
  uint64_t maximum;  // A result of the pass's own.

  NYBBLE_HD void flag(Fault fault, int64_t row, int64_t col) {
    raise_to(&first_fault, ~static_cast<uint64_t>(row << 34 | col << 4 | static_cast<int64_t>(fault)));
  }
  Fault fault() const { return first_fault == 0 ? Fault::none : static_cast<Fault>(~first_fault & 15); }
  int64_t row() const { return static_cast<int64_t>(~first_fault >> 34); }
  int64_t col() const { return static_cast<int64_t>(~first_fault >> 4 & 0x3FFFFFFF); }
};

}  // namespace nybble
