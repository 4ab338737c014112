// Plain loops on the widest vectors that give the same bits: AVX2, but no FMA, which would round differently.
#pragma once

#include <type_traits>

#include "cpu/crew.h"
#include "nybble/types.h"

namespace nybble::cpu {

/// Calls `work` with the type as a constant, so that its loops need not ask for it.
template <class Work>
void with_dtype(DType dtype, const Work& work) {
  if (dtype == DType::bf16) return work(std::integral_constant<DType, DType::bf16>());
  if (dtype == DType::f16) return work(std::integral_constant<DType, DType::f16>());
  work(std::integral_constant<DType, DType::f32>());
}

/// All that `task` calls is compiled into it. By value: the compiler then knows that no store changes it.
template <class Task>
#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
__attribute__((flatten)) void run_wide(const Task task, int64_t first, int64_t end) {
  for (int64_t index = first; index < end; ++index) task(index);
}

/// As share_out(), for a task at a time.
template <class Task>
void for_each_wide(int64_t count, int64_t work, const Task& task) {
  share_out(count, work, [&](int64_t first, int64_t end) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2")) {
      for (int64_t index = first; index < end; ++index) task(index);
      return;
    }
#endif
    run_wide(task, first, end);
  });
}

}  // namespace nybble::cpu
