// Producers, for the operations that are made of them.
#pragma once

#include "backend/arena.h"
#include "backend/prologue.h"

namespace nybble {

void check_norm(const char* what, const Norm& norm, int64_t cols, DType dtype);
void check_producer(const Producer& producer, const Matrix& x);
void check_transform(const char* what, const Transform& transform, int64_t cols);

/// Throws if `output` overlaps anything that the producer reads or writes.
void check_apart(const char* what, const Matrix& output, const Matrix& x, const Producer& producer);

}  // namespace nybble
