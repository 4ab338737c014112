#include "tensor.h"

#include <algorithm>

#include "support/fail.h"

namespace nybble::python {
namespace {

using Code = nb::dlpack::dtype_code;

/// DLPack's DLPackExchangeAPI, which nanobind does not declare. The entries that we do not call are left
/// untyped.
struct ExchangeApi {
  uint32_t major, minor;
  const void* previous;
  const void* unused[3];
  int (*view)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

/// Its references are never dropped, because the interpreter is gone before statics are.
struct Torch {
  nb::handle module, tensor_type;
  const ExchangeApi* api = nullptr;

  void find_api() {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
    const auto* found =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (found->major == 1 && found->view != nullptr) api = found;
  }
};

/// Imported on first use, so that work on files never waits for it.
Torch& torch() {
  static Torch attached;
  if (!attached.tensor_type) {
    attached.module = nb::module_::import_("torch").release();
    attached.tensor_type = nb::object(attached.module.attr("Tensor")).release();
    attached.find_api();
  }
  return attached;
}

struct ElementType {
  std::string_view stored;
  const char* in_torch;
  Code code;
  int bits;
};

constexpr ElementType kElementTypes[] = {{"BF16", "bfloat16", Code::Bfloat, 16},
                                         {"F16", "float16", Code::Float, 16},
                                         {"F32", "float32", Code::Float, 32},
                                         {"F64", "float64", Code::Float, 64},
                                         {"U8", "uint8", Code::UInt, 8},
                                         {"U16", "uint16", Code::UInt, 16},
                                         {"U32", "uint32", Code::UInt, 32},
                                         {"U64", "uint64", Code::UInt, 64},
                                         {"I8", "int8", Code::Int, 8},
                                         {"I16", "int16", Code::Int, 16},
                                         {"I32", "int32", Code::Int, 32},
                                         {"I64", "int64", Code::Int, 64},
                                         {"BOOL", "bool", Code::Bool, 8},
                                         {"C64", "complex64", Code::Complex, 64},
                                         {"F8_E4M3", "float8_e4m3fn", Code::Float8_E4M3FN, 8}};

std::string device_name(int cuda_index) { return cuda_index < 0 ? "cpu" : formatted("cuda:{}", cuda_index); }

}  // namespace

bool allow_exchange_api(bool allowed) {
  torch().api = nullptr;
  if (allowed) torch().find_api();
  return torch().api != nullptr;
}

TorchType torch_type(std::string_view stored) {
  const auto* found = std::ranges::find(kElementTypes, stored, &ElementType::stored);
  if (found == std::end(kElementTypes)) fail("expected plain floats or integers, found {}", stored);
  return nb::borrow<TorchType>(torch().module.attr(found->in_torch));
}

TorchTensor empty(const std::vector<int64_t>& shape, const TorchType& dtype, nb::handle device) {
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  return nb::borrow<TorchTensor>(
      torch().module.attr("empty")(sizes, nb::arg("dtype") = dtype, nb::arg("device") = device));
}

TorchTensor empty_on_cpu(const std::vector<int64_t>& shape, std::string_view stored) {
  return empty(shape, torch_type(stored), nb::str("cpu"));
}

TorchTensor contiguous(const TorchTensor& tensor) {
  return nb::borrow<TorchTensor>(tensor.attr("detach")().attr("contiguous")());
}

void Place::expect_beside(const Place& other) const {
  if (cuda_index == other.cuda_index) return;
  fail("expected {} on {}, like {}; found it on {}", role, device_name(other.cuda_index), other.role,
       device_name(cuda_index));
}

TensorView::TensorView(nb::handle tensor, const char* role, Strides layout) : place_{role} {
  const Torch& library = torch();
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(library.tensor_type.ptr())) == 0)
    fail("expected {} to be a torch.Tensor, found {}", role, nb::inst_name(tensor).c_str());
  if (library.api != nullptr) {
    if (library.api->view(tensor.ptr(), &dl_) != 0) throw nb::python_error();
  } else {
    capsule_ = library.module.attr("to_dlpack")(tensor.attr("detach")());
    dl_ = *static_cast<const nb::dlpack::dltensor*>(nb::borrow<nb::capsule>(capsule_).data());
  }
  if (const int type = dl_.device.device_type; type == nb::device::cuda::value) {
    place_.cuda_index = dl_.device.device_id;
  } else if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    fail("expected {} on the CPU or a CUDA GPU, found DLPack device type {}", role, type);
  }
  if (layout == Strides::any) return;
  if (layout == Strides::matrix && dl_.ndim == 2 && dl_.strides != nullptr && dl_.strides[1] == 1 &&
      dl_.shape[0] > 1) {
    row_stride_ = std::max<int64_t>(dl_.strides[0], 1);
    return;
  }
  int64_t dense = 1;
  for (int i = dl_.ndim - 1; i >= 0 && dl_.strides != nullptr; dense *= dl_.shape[i--]) {
    if (dl_.shape[i] > 1 && dl_.strides[i] != dense && elements() > 0)
      fail("expected {} to be contiguous", role);
  }
}

Device TensorView::device() const {
  Device device{place_.cuda_index};
  if (!device.is_cuda()) return device;
  if (torch().api == nullptr) {
    const nb::object stream = torch().module.attr("cuda").attr("current_stream")(device.cuda_index);
    device.stream = PyLong_AsVoidPtr(nb::object(stream.attr("cuda_stream")).ptr());
  } else if (torch().api->current_stream(nb::device::cuda::value, device.cuda_index, &device.stream) != 0) {
    throw nb::python_error();
  }
  return device;
}

MutableMatrix TensorView::matrix() const {
  const auto code = static_cast<Code>(dl_.dtype.code);
  const bool is_float = code == Code::Float && (dl_.dtype.bits == 16 || dl_.dtype.bits == 32);
  if (!is_float && code != Code::Bfloat)
    fail("expected {} in float32, float16 or bfloat16, found another type of {} bits", place_.role,
         dl_.dtype.bits);
  if (dl_.ndim == 0) fail("expected {} to have a dimension, found a scalar", place_.role);
  int64_t rows = 1;
  for (int i = 0; i + 1 < dl_.ndim; ++i) rows *= dl_.shape[i];
  const DType dtype = !is_float ? DType::bf16 : dl_.dtype.bits == 16 ? DType::f16 : DType::f32;
  const int64_t cols = dl_.shape[dl_.ndim - 1];
  return {data(), dtype, rows, cols, row_stride_ > 0 ? row_stride_ : cols};
}

void* TensorView::bytes(size_t expected) const {
  if (size_in_bytes() != expected)
    fail("expected {} bytes in {}, found {}", expected, place_.role, size_in_bytes());
  return data();
}

size_t TensorView::size_in_bytes() const { return elements() * dl_.dtype.bits * dl_.dtype.lanes / 8; }

std::string TensorView::stored_type() const {
  for (const ElementType& type : kElementTypes) {
    if (type.code == static_cast<Code>(dl_.dtype.code) && type.bits == dl_.dtype.bits)
      return std::string(type.stored);
  }
  fail("expected plain floats or integers in {}, found another type of {} bits", place_.role, dl_.dtype.bits);
}

int64_t TensorView::elements() const {
  int64_t count = 1;
  for (int i = 0; i < dl_.ndim; ++i) count *= dl_.shape[i];
  return count;
}

void* bytes_beside(const Place& other, nb::handle tensor, const char* role, size_t bytes) {
  const TensorView view(tensor, role);
  view.place().expect_beside(other);
  return view.bytes(bytes);
}

void* host_bytes(nb::handle tensor, const char* role, size_t bytes) {
  return bytes_beside({"a checkpoint's tensors"}, tensor, role, bytes);
}

MutableMatrix matrix_beside(const Place& other, const MaybeTensor& tensor, const char* role) {
  if (!tensor) return {};
  const TensorView view(*tensor, role, Strides::matrix);
  view.place().expect_beside(other);
  return view.matrix();
}

}  // namespace nybble::python
