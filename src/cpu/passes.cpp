// The passes of quant/ as OpenMP loops.
#include "backend/passes.h"

#include "cpu/operations.h"

namespace nybble::cpu {
namespace {

/// By value: the compiler then knows that no store changes the pass.
template <class Pass>
void run_row(const Pass pass, int64_t row, int64_t pieces) {
  for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
}

/// Wider vectors, but no FMA, which would round differently.
template <class Pass>
#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
void run_row_avx2(const Pass pass, int64_t row, int64_t pieces) {
  for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
}

template <class Pass>
void run_rows(const Pass& pass, int64_t rows, int64_t pieces) {
  const auto run = features().avx2 ? run_row_avx2<Pass> : run_row<Pass>;
  // A strip at a time, so that no two threads write into the same atom.
#pragma omp parallel for schedule(dynamic, kAtomRows) if (rows * pieces > 1024 || rows > 128)
  for (int64_t row = 0; row < rows; ++row) run(pass, row, pieces);
}

}  // namespace

void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces) {
  std::visit([&](const auto& one) { run_rows(one, rows, pieces); }, pass.pass);
}

}  // namespace nybble::cpu
