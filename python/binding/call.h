// What the calls of all operations share.
#pragma once

#include "ops/buffer.h"
#include "values.h"

namespace nybble::python {

inline bool batch_invariant = false;  // For the process, like PyTorch's own switches. The GIL guards it.

inline thread_local bool watches_graphs = true;

/// One call. All its operands must be where its input is.
class Call {
 public:
  explicit Call(nb::handle input);

  const Place& place() const { return view_.place(); }
  const Device& device() const { return device_; }
  MutableMatrix input() const { return input_; }

  MutableMatrix matrix(const MaybeTensor& tensor, const char* role) const {
    return matrix_beside(place(), tensor, role);
  }

  template <class T = std::byte>
  T* array(nb::handle tensor, const char* role, size_t count) const {
    return static_cast<T*>(bytes_beside(place(), tensor, role, count * sizeof(T)));
  }

  /// Says that the call reads this weight. If it is being captured, the graph's kernels are fixed for it from
  /// now on.
  void reads(const PackedWeight& weight, const ActivationOptions& activations) const;

  /// It lasts as long as this object. On a GPU it comes from PyTorch's allocator, so that it is private to
  /// the stream and stays valid in a captured graph.
  std::span<std::byte> workspace(size_t bytes);

  template <class Args, class Operation>
  void run(Operation operation, const Args& args) {
    const std::span<std::byte> memory = workspace(workspace_bytes(args));
    const nb::gil_scoped_release released;  // A launch blocks when the GPU's queue is full.
    operation(args, memory);
  }

 private:
  nb::object tensor_, device_memory_;
  TensorView view_;
  MutableMatrix input_;
  Device device_;
  std::shared_ptr<const void> capture_;
  std::optional<Buffer> host_memory_;
};

/// The widest spread of scales for which all living graphs that read this weight are right. Empty if there is
/// no such graph.
std::optional<int> captured_spread(const TorchTensor& packed);

}  // namespace nybble::python
