#include "cuda/runtime/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "backend/passes.h"
#include "cuda/runtime/runtime.h"
#include "support/fail.h"

namespace nybble::cuda {
namespace {

std::string library_file() { return formatted("libcublasLt.so.{}", CUBLAS_VER_MAJOR); }

/// Null if it is not there.
void* library() {
  static void* const handle = [] {
    void* const opened = dlopen(library_file().c_str(), RTLD_NOW);
    return opened != nullptr ? opened
                             : dlopen((NYBBLE_CUDA_LIBRARY_DIR "/" + library_file()).c_str(), RTLD_NOW);
  }();
  return handle;
}

void* symbol(const char* name) {
  if (library() == nullptr)
    fail("expected {} on the library path or in {}, found it in neither", library_file(),
         NYBBLE_CUDA_LIBRARY_DIR);
  void* address = dlsym(library(), name);
  if (address == nullptr) fail("cuBLASLt has no function {}", name);
  return address;
}

#define NYBBLE_BLAS(function, ...)                                                              \
  do {                                                                                          \
    static const auto call = reinterpret_cast<decltype(&(function))>(symbol(#function));        \
    const cublasStatus_t status = call(__VA_ARGS__);                                            \
    if (status != CUBLAS_STATUS_SUCCESS) fail(#function " failed with status {}", int{status}); \
  } while (false)

cublasLtHandle_t handle_for(int index) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[index];
  if (handle == nullptr) {
    // Creation allocates, which a stream capture in progress would otherwise forbid.
    struct RelaxedCapture {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
      ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
    } const relaxed;
    NYBBLE_BLAS(cublasLtCreate, &handle);
  }
  return handle;
}

/// cuBLASLt is column-major, so it sees each of our matrices transposed.
cublasLtMatrixLayoutOpaque_t layout(cudaDataType type, int64_t rows, int64_t cols, int64_t stride) {
  cublasLtMatrixLayoutOpaque_t result;
  NYBBLE_BLAS(cublasLtMatrixLayoutInit_internal, &result, sizeof result, type, cols, rows, stride);
  return result;
}

template <class T>
void prefer(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  NYBBLE_BLAS(cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value, sizeof value);
}

template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  NYBBLE_BLAS(cublasLtMatmulDescSetAttribute, operation, attribute, static_cast<const void*>(&value),
              sizeof(T));
}

void set_block_scales([[maybe_unused]] cublasLtMatmulDesc_t operation, [[maybe_unused]] const Gemm& problem) {
#if CUDART_VERSION >= 12080
  static_assert(kE2m1Type == CUDA_R_4F_E2M1);
  const int32_t mode = problem.input_type == kE2m1Type ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3
                                                       : CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
  set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
  set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
  set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, problem.w_scales);
  set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, problem.x_scales);
#else
  fail("block scales expect a build with CUDA 12.8 or later, found {}", CUDART_VERSION);
#endif
}

}  // namespace

bool has_blas() { return library() != nullptr; }

void gemm(const Gemm& problem, std::span<std::byte> workspace, const Device& device) {
  const DeviceScope scope(device);
  cublasLtHandle_t handle = handle_for(device.cuda_index);

  cublasLtMatmulDescOpaque_t operation;
  NYBBLE_BLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  set(&operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (problem.w_scales != nullptr) set_block_scales(&operation, problem);
  if (problem.bias != nullptr) {
    set(&operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(&operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, problem.bias);
  }
  auto w = layout(problem.input_type, problem.rows, problem.cols, problem.w_stride);
  auto x = layout(problem.input_type, problem.tokens, problem.cols, problem.x_stride);
  auto y = layout(problem.output_type, problem.tokens, problem.rows, problem.y_stride);

  cublasLtMatmulPreferenceOpaque_t preference;
  NYBBLE_BLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
  for (const auto& [attribute, data] : {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.w},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.x},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.y},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.y}}) {
    const auto bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data)) | 256;
    prefer<uint32_t>(&preference, attribute, bits & -bits);
  }
  prefer<uint64_t>(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace.size());
  // The other ways to finish a split of k round partial sums, or add them in whatever order they arrive.
  prefer<uint32_t>(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                   CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);

  cublasLtMatmulHeuristicResult_t choice;
  int choices = 0;
  NYBBLE_BLAS(cublasLtMatmulAlgoGetHeuristic, handle, &operation, &w, &x, &y, &y, &preference, 1, &choice,
              &choices);
  if (choices == 0) {
    fail("cuBLASLt has no kernel for {} tokens and a {} x {} weight", problem.tokens, problem.rows,
         problem.cols);
  }
  NYBBLE_BLAS(cublasLtMatmul, handle, &operation, &problem.alpha, problem.w, &w, problem.x, &x, &problem.beta,
              problem.y, &y, problem.y, &y, &choice.algo, workspace.data(), workspace.size(),
              stream_of(device));
}

void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y,
                       std::span<std::byte> workspace, const Device& device) {
  const bool is_given = addend.data != nullptr, is_row = is_given && addend.data != y.data;
  const bool is_bias = is_row && addend.dtype == y.dtype && x.dtype == y.dtype &&
                       reinterpret_cast<uintptr_t>(addend.data) % 16 == 0 && y.cols % 8 == 0;
  if (is_row && !is_bias) run_pass({CopyPass{addend, y}}, y.rows, y.cols, device);
  const auto type = [](DType dtype) {
    return dtype == DType::f32 ? CUDA_R_32F : dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
  };
  gemm({type(x.dtype), type(y.dtype), x.rows, weight.rows, x.cols, weight.data, weight.stride, x.data,
        x.stride, y.data, y.stride, 1, is_given && !is_bias ? 1.F : 0.F, nullptr, nullptr,
        is_bias ? addend.data : nullptr},
       workspace, device);
}

}  // namespace nybble::cuda
