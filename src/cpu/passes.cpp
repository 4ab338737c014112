// The passes of quant/, on all threads.
#include "backend/passes.h"

#include "cpu/operations.h"
#include "cpu/wide.h"

namespace nybble::cpu {
namespace {

/// A strip at a time, so that no two threads write into the same atom.
template <class Pass>
void run_rows(const Pass& pass, int64_t rows, int64_t pieces) {
  for_each_wide(ceil_div(rows, kAtomRows), 64 * rows * std::max<int64_t>(pieces, 8), [=](int64_t strip) {
    for (int64_t row = strip * kAtomRows; row < std::min(rows, (strip + 1) * kAtomRows); ++row) {
      for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
    }
  });
}

}  // namespace

void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces) {
  std::visit([&](const auto& one) { run_rows(one, rows, pieces); }, pass.pass);
}

}  // namespace nybble::cpu
