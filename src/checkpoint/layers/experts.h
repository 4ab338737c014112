// A block's experts as stacks, or as a layer for each projection of each expert, and the way between the two.
#pragma once

#include <functional>

#include "checkpoint/layers/layer.h"

namespace nybble {

/// A plain tensor as a layer that is not quantised, if it is the weight of a linear layer or a stack of
/// experts. It has no bias yet.
std::optional<Layer> plain_layer(const TensorMap& tensors, const Tensor& tensor, const Family& family);

/// How a tensor of three dimensions holds its experts. Empty if its name and its partners' shapes are not
/// those of a stack. Each element must be one weight.
std::optional<DenseForm> stack_form(const TensorMap& tensors, const Tensor& tensor);

std::optional<ExpertPlace> expert_place(const Layer& layer);

/// The name of the plain tensor that holds a stack's biases.
inline std::string stack_bias_name(const Layer& stack) { return stack.module + "_bias"; }

/// Separate layers of gate, up and down for a stack, or for a layer that is one expert's gate and up. A
/// stack's bias moves from `plain` into them. Any other layer comes back as it is.
std::vector<Layer> split_experts(const Layer& layer, TensorMap& plain, const Family& family);

enum class Joining : uint8_t {
  gate_and_up,  // One layer for both, in each expert.
  stacks,       // The same in two stacks, whose biases go to `plain`.
  values,       // Such stacks, not quantised.
};

/// Joins each block's separate layers, unless that would lose something or `accepts` refuses a result. Stacks
/// are named and turned as the family's class has them.
void join_experts(std::vector<Layer>& layers, TensorMap& plain, const Family& family, Joining joining,
                  const std::function<bool(const Layer&)>& accepts);

}  // namespace nybble
