// A checkpoint's layers, made from Python's tensors and read into them.
#pragma once

#include "checkpoint/layers/layer.h"
#include "values.h"

namespace nybble::python {

/// It keeps the tensor alive, which must be on the CPU.
Tensor stored_tensor(const std::string& name, const TorchTensor& given);

void bind_layers(nb::module_& m);

}  // namespace nybble::python
