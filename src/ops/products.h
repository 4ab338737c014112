// From checked calls to launches. Several parts make one launch, if they can_join().
#pragma once

#include "cuda/plan/decode.h"
#include "backend/product.h"

namespace nybble {

/// Throws unless the call's shapes and types are right.
Kernel checked_kernel(const LinearArgs& args);
Kernel choose_kernel(const LinearArgs& args);

/// Whether two calls, which both chose `kernel`, differ only in their rows and pointers.
bool can_join(const LinearArgs& a, const LinearArgs& b, Kernel kernel);

/// Whether it is a single decode launch, which alone has an epilogue.
bool has_epilogue(const LinearArgs& args, Kernel kernel);

/// Beside staged operands.
size_t product_bytes(std::span<const Product> parts, Kernel kernel);

void multiply(std::span<const Product> parts, Kernel kernel, std::byte* workspace,
              cuda::Epilogue epilogue = cuda::Epilogue::none, const cuda::DecodeFusion& fusion = {});

struct ExpertsProblem;
void trace_experts(const ExpertsProblem& problem, Kernel kernel);

}  // namespace nybble
