cmake_minimum_required(VERSION 3.25)
project(nybble VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(have_nvcc ON)
endif()
option(NYBBLE_CUDA "Build the GPU kernels" ${have_nvcc})
option(NYBBLE_PYTHON "Build the Python binding" OFF)
option(NYBBLE_TESTS "Build the tests and the tuning sweep" OFF)
option(NYBBLE_FUZZ "Build the libFuzzer target; see scripts/fuzz" OFF)
option(NYBBLE_QUICK_KERNELS "Leave most GPU kernels unoptimised, for a machine that only compiles them" OFF)
option(NYBBLE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${NYBBLE_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(NYBBLE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90-real) # GPUs after Hopper run the sm_80 PTX.
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit 12.5 REQUIRED)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  if(NYBBLE_QUICK_KERNELS AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
    # Not the wgmma kernels, whose machine code a test reads.
    set(has_wgmma $<STREQUAL:$<TARGET_PROPERTY:CUDA_ARCHITECTURES>,90a-real>)
    add_compile_options($<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<NOT:${has_wgmma}>>:-Ofc=max>)
  endif()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(CLI11 2.1 CONFIG REQUIRED)

# ---- The library ----

add_library(nybble STATIC
  src/cpu/attention.cpp
  src/cpu/dense.cpp
  src/ops/experts_in_turn.cpp
  src/cpu/linear.cpp
  src/cpu/isa/portable.cpp
  src/cpu/produce.cpp
  src/ops/buffer.cpp
  src/ops/check.cpp
  src/cuda/plan/kernels.cpp
  src/cuda/plan/decode.cpp
  src/cuda/plan/expand.cpp
  src/cuda/plan/experts.cpp
  src/cuda/plan/prefill.cpp
  src/cuda/plan/groups.cpp
  src/decoder/decoder.cpp
  src/ops/experts.cpp
  src/ops/fused.cpp
  src/ops/input.cpp
  src/ops/linear.cpp
  src/formats/names.cpp
  src/ops/native.cpp
  src/ops/produce.cpp
  src/ops/products.cpp
  src/ops/staged_operands.cpp
  src/ops/weight.cpp
  src/quant/comfy_rule.cpp
  src/quant/pack_transform.cpp
  src/quant/recast.cpp
  src/quant/reference.cpp
  src/quant/transforms.cpp
  src/support/text.cpp)
add_library(nybble::nybble ALIAS nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(nybble PUBLIC cxx_std_20)

# What our own code needs, and the library's users do not.
add_library(nybble_internal INTERFACE)
target_include_directories(nybble_internal INTERFACE include src)
target_compile_definitions(nybble_internal INTERFACE
  NYBBLE_CUDA=$<BOOL:${NYBBLE_CUDA}> NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_internal INTERFACE fmt::fmt-header-only OpenMP::OpenMP_CXX)
target_link_libraries(nybble PRIVATE $<BUILD_INTERFACE:nybble_internal> OpenMP::OpenMP_CXX)

# Nobody traps on floating-point exceptions, and saying so lets the codecs' selects vectorise.
target_compile_options(nybble PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(nybble PRIVATE src/cpu/isa/avx2.cpp src/cpu/isa/avx512.cpp)
  set_source_files_properties(src/cpu/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-ffp-contract=fast")
  # GCC 12 takes the deliberately undefined operands in its own AVX-512 headers for ours.
  set_source_files_properties(src/cpu/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512bw;-mavx512dq;-mfma;-ffp-contract=fast;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()

if(NYBBLE_CUDA)
  # The runtime is static and cuBLASLt is opened on first use, so a CUDA build starts on any machine.
  target_link_libraries(nybble_internal INTERFACE CUDA::cudart_static)
  target_link_libraries(nybble PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_sources(nybble PRIVATE
    src/cuda/attention/attention.cu src/cuda/runtime/blas.cpp src/cuda/linear/decode/decode.cpp src/cuda/linear/generic/expand.cu src/cuda/linear/generic/finish.cu src/cuda/linear/generic/mma.cu
    src/cuda/experts/experts.cpp src/cuda/experts/experts_route.cu
    src/cuda/linear/generic/native.cpp src/cuda/runtime/passes.cu src/cuda/linear/prefill/prefill.cpp src/cuda/produce/produce_by_group.cu
    src/cuda/produce/produce_by_token.cu src/cuda/produce/produce_in_step.cu src/cuda/produce/quantize_input.cu
    src/cuda/runtime/runtime.cpp src/cuda/runtime/tensor_map.cpp)
  set_source_files_properties(src/cuda/runtime/blas.cpp PROPERTIES
    COMPILE_DEFINITIONS NYBBLE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  foreach(format nvfp4 mxfp4 mxfp8 fp8 fp8_block)
    foreach(family decode prefill prefill_fp8 experts_decode experts_prefill)
      file(GLOB_RECURSE source src/cuda/${family}_format.cu)
      add_library(nybble_${format}_${family} OBJECT ${source})
      target_link_libraries(nybble_${format}_${family} PRIVATE nybble_internal)
      target_compile_definitions(nybble_${format}_${family} PRIVATE NYBBLE_FORMAT=${format})
      target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_${format}_${family}>)
    endforeach()
    # wgmma is Hopper's alone.
    set_target_properties(nybble_${format}_prefill nybble_${format}_prefill_fp8 nybble_${format}_experts_prefill
      PROPERTIES CUDA_ARCHITECTURES 90a-real)
  endforeach()
endif()

# ---- Checkpoints, benchmarks and the command line: shared by the native program and the Python package ----

# It sees nothing of CUDA, so a compiler cache serves every kind of build.
add_library(nybble_checkpoint STATIC src/checkpoint/all.cpp src/checkpoint/dialects/all.cpp)
add_library(nybble::checkpoint ALIAS nybble_checkpoint)
set_target_properties(nybble_checkpoint PROPERTIES EXPORT_NAME checkpoint)
target_include_directories(nybble_checkpoint PRIVATE src)
target_compile_definitions(nybble_checkpoint PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
target_compile_options(nybble_checkpoint PRIVATE
  $<$<CONFIG:Release>:-O2> $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
target_link_libraries(nybble_checkpoint PUBLIC nybble
  $<BUILD_INTERFACE:fmt::fmt-header-only> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  PRIVATE OpenMP::OpenMP_CXX OpenSSL::Crypto)

add_library(nybble_tools STATIC
  src/bench/bench.cpp
  src/bench/harness.cpp
  src/cli/cli.cpp
  src/cli/inspect.cpp
  src/cli/report.cpp)
set_source_files_properties(src/cli/cli.cpp src/cli/inspect.cpp src/cli/report.cpp src/checkpoint/dialects/all.cpp
  PROPERTIES COMPILE_OPTIONS -O1) # No time is spent in these.
if(NYBBLE_CUDA)
  target_sources(nybble_tools PRIVATE src/bench/kernels.cu)
endif()
target_link_libraries(nybble_tools PUBLIC nybble nybble_checkpoint nybble_internal PRIVATE CLI11::CLI11)

if(NYBBLE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS python/binding/all.cpp)
  target_link_libraries(_core PRIVATE nybble_tools)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL) # PyTorch brings a CUDA runtime and an fmt of its own.
  install(TARGETS _core DESTINATION nybble)
else()
  add_executable(nybble_cli src/cli/main.cpp)
  set_target_properties(nybble_cli PROPERTIES OUTPUT_NAME nybble)
  target_link_libraries(nybble_cli PRIVATE nybble_tools)
  include(cmake/package.cmake)
endif()

if(NYBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(NYBBLE_CUDA)
    foreach(sweep sweep_decode sweep_prefill)
      add_executable(${sweep} bench/${sweep}.cpp)
      target_link_libraries(${sweep} PRIVATE nybble_tools)
    endforeach()
  endif()
endif()

if(NYBBLE_FUZZ)
  add_executable(fuzz_checkpoint tests/fuzz/fuzz_checkpoint.cpp tests/cpp/checkpoint/samples.cpp)
  target_link_libraries(fuzz_checkpoint PRIVATE nybble nybble_checkpoint nybble_internal -fsanitize=fuzzer)
endif()
