#include "tensor.h"

#include "support/fail.h"

namespace nb = nanobind;

namespace nybble::python {
namespace {

constexpr int32_t kDlCpu = 1, kDlCuda = 2, kDlPinnedHost = 3;
constexpr uint8_t kDlFloat = 2, kDlBfloat = 4;

/// DLPack 1.x's DLPackExchangeAPI; the entries that we do not call are left untyped.
struct ExchangeApi {
  uint32_t major, minor;
  const void* previous;
  const void* unused[3];
  int (*view)(void* object, DlTensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

// Set once. The references are never dropped, because the interpreter is gone before statics are.
struct {
  nb::handle module, tensor_type;
  const ExchangeApi* api = nullptr;
} torch;

}  // namespace

bool attach_torch(nb::handle module, bool allow_exchange_api) {
  torch.module = module.inc_ref();
  torch.tensor_type = nb::object(module.attr("Tensor")).release();
  const nb::object capsule = nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", nb::none());
  torch.api = nullptr;
  if (allow_exchange_api && PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->view != nullptr) torch.api = api;
  }
  return torch.api != nullptr;
}

TensorView::TensorView(nb::handle tensor, const char* role, bool as_matrix) : role_(role) {
  if (!torch.tensor_type ||
      PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) == 0) {
    fail("expected {} to be a torch.Tensor, found {}", role, nb::inst_name(tensor).c_str());
  }
  if (torch.api != nullptr) {
    if (torch.api->view(tensor.ptr(), &dl_) != 0) throw nb::python_error();
  } else {
    capsule_ = torch.module.attr("to_dlpack")(tensor.attr("detach")());
    dl_ = *static_cast<const DlTensor*>(nb::borrow<nb::capsule>(capsule_).data());
  }
  if (dl_.device_type == kDlPinnedHost) dl_.device_type = kDlCpu;
  if (dl_.device_type == kDlCpu) {
    dl_.device_id = -1;
  } else if (dl_.device_type != kDlCuda) {
    fail("expected {} on the CPU or a CUDA GPU, found DLPack device type {}", role, dl_.device_type);
  }
  if (as_matrix && dl_.ndim == 2 && dl_.strides != nullptr && dl_.strides[1] == 1 && dl_.shape[0] > 1) {
    row_stride_ = std::max<int64_t>(dl_.strides[0], 1);
    return;
  }
  int64_t dense = 1;
  for (int i = dl_.ndim - 1; i >= 0 && dl_.strides != nullptr; dense *= dl_.shape[i--]) {
    if (dl_.shape[i] > 1 && dl_.strides[i] != dense && elements() > 0) {
      fail("expected {} to be contiguous", role);
    }
  }
}

Device TensorView::device() const {
  Device device{dl_.device_id};
  if (!device.is_cuda()) return device;
  if (torch.api == nullptr) {
    const nb::object stream = torch.module.attr("cuda").attr("current_stream")(dl_.device_id);
    device.stream = PyLong_AsVoidPtr(nb::object(stream.attr("cuda_stream")).ptr());
  } else if (torch.api->current_stream(kDlCuda, dl_.device_id, &device.stream) != 0) {
    throw nb::python_error();
  }
  return device;
}

void TensorView::expect_device_of(const TensorView& other) const {
  if (dl_.device_id == other.dl_.device_id) return;
  fail("expected {} on {}, like {}; found it on {}", role_, other.device_name(), other.role_, device_name());
}

MutableMatrix TensorView::matrix() const {
  const bool is_float = dl_.type_code == kDlFloat && (dl_.type_bits == 16 || dl_.type_bits == 32);
  if (!is_float && dl_.type_code != kDlBfloat) {
    fail("expected {} in float32, float16 or bfloat16, found another type of {} bits", role_, dl_.type_bits);
  }
  if (dl_.ndim == 0) fail("expected {} to have a dimension, found a scalar", role_);
  int64_t rows = 1;
  for (int i = 0; i + 1 < dl_.ndim; ++i) rows *= dl_.shape[i];
  const DType dtype = !is_float ? DType::bf16 : dl_.type_bits == 16 ? DType::f16 : DType::f32;
  const int64_t cols = dl_.shape[dl_.ndim - 1];
  return {data(), dtype, rows, cols, row_stride_ > 0 ? row_stride_ : cols};
}

void* TensorView::bytes(size_t expected) const {
  if (size_in_bytes() != expected) {
    fail("expected {} bytes in {}, found {}", expected, role_, size_in_bytes());
  }
  return data();
}

size_t TensorView::size_in_bytes() const { return elements() * dl_.type_bits * dl_.type_lanes / 8; }

int64_t TensorView::elements() const {
  int64_t count = 1;
  for (int i = 0; i < dl_.ndim; ++i) count *= dl_.shape[i];
  return count;
}

std::string TensorView::device_name() const {
  return dl_.device_id < 0 ? "cpu" : formatted("cuda:{}", dl_.device_id);
}

}  // namespace nybble::python
