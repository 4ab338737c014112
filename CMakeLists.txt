cmake_minimum_required(VERSION 3.25)
project(nybble VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(have_nvcc ON)
endif()
option(NYBBLE_CUDA "Build the GPU kernels" ${have_nvcc})
option(NYBBLE_PYTHON "Build the Python binding" OFF)
option(NYBBLE_TESTS "Build the tests and the tuning sweeps" OFF)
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
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0) # One unit a target: most of a file's time goes into the headers that all share.
set(CMAKE_COMPILE_WARNING_AS_ERROR ${NYBBLE_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(CLI11 2.1 CONFIG REQUIRED)

# What our own code needs, and the library's users do not. Nothing in it depends on CUDA, so the same objects serve a
# build with it and one without.
add_library(nybble_internal INTERFACE)
target_include_directories(nybble_internal INTERFACE include src)
target_compile_definitions(nybble_internal INTERFACE NYBBLE_VERSION="${PROJECT_VERSION}")
# Nobody traps on floating-point exceptions, and saying so lets the codecs' selects vectorise.
target_compile_options(nybble_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math>)
# Where every processor has FMA, the compiler would fuse the quantisers' steps, and give other codes.
target_compile_options(nybble_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
target_link_libraries(nybble_internal INTERFACE fmt::fmt-header-only OpenMP::OpenMP_CXX)

# An object library of the files that match some patterns. Its .cpp files are compiled as one unit.
function(nybble_objects target)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${target} PRIVATE nybble_internal)
  list(FILTER sources INCLUDE REGEX [[\.cu$]])
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# The objects of such libraries, to be listed as sources.
function(nybble_objects_of result)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:nybble_\\0>")
  set(${result} ${ARGN} PARENT_SCOPE)
endfunction()

# ---- The library ----

nybble_objects(nybble_base src/support/*.cpp src/formats/*.cpp src/quant/*.cpp src/backend/*.cpp)
nybble_objects(nybble_ops src/ops/*.cpp src/ops/*/*.cpp src/decoder/*.cpp)
nybble_objects(nybble_cuda_plan src/cuda/plan/*.cpp)
nybble_objects(nybble_cuda_absent src/cuda/absent.cpp)
nybble_objects(nybble_cpu src/cpu/*.cpp)

add_library(nybble_cpu_isa OBJECT src/cpu/isa/portable.cpp)
target_link_libraries(nybble_cpu_isa PRIVATE nybble_internal)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(nybble_cpu_isa PRIVATE src/cpu/isa/avx2.cpp src/cpu/isa/avx512.cpp)
  set_source_files_properties(src/cpu/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-ffp-contract=fast")
  # GCC 12 takes the deliberately undefined operands in its own AVX-512 headers for ours.
  set_source_files_properties(src/cpu/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512bw;-mavx512dq;-mfma;-ffp-contract=fast;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(nybble_cpu_isa PRIVATE src/cpu/isa/neon.cpp)
  set_source_files_properties(src/cpu/isa/neon.cpp PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod;-ffp-contract=fast")
endif()

if(NYBBLE_CUDA)
  include(cmake/cuda.cmake)
else()
  set(cuda_parts cuda_absent)
endif()

nybble_objects_of(objects base cpu cpu_isa cuda_plan ${cuda_parts} ops)
add_library(nybble STATIC ${objects})
add_library(nybble::nybble ALIAS nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(nybble PUBLIC cxx_std_20)
target_link_libraries(nybble PRIVATE OpenMP::OpenMP_CXX ${cuda_libraries})

# ---- Checkpoints ----

nybble_objects(nybble_checkpoint_core
  src/checkpoint/files/*.cpp src/checkpoint/models/*.cpp src/checkpoint/layers/*.cpp src/checkpoint/read/*.cpp
  src/checkpoint/policy/*.cpp src/checkpoint/write/*.cpp src/checkpoint/jobs/*.cpp)
nybble_objects(nybble_dialects src/checkpoint/dialects/*.cpp)
target_compile_options(nybble_checkpoint_core PRIVATE
  $<$<CONFIG:Release>:-O2> $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)

nybble_objects_of(objects checkpoint_core dialects)
add_library(nybble_checkpoint STATIC ${objects})
add_library(nybble::checkpoint ALIAS nybble_checkpoint)
set_target_properties(nybble_checkpoint PROPERTIES EXPORT_NAME checkpoint)
target_link_libraries(nybble_checkpoint PUBLIC nybble PRIVATE OpenMP::OpenMP_CXX OpenSSL::Crypto)

# ---- Benchmarks and the command line, for the native program and the Python package ----

nybble_objects(nybble_commands src/cli/arguments.cpp src/cli/commands.cpp src/cli/inspect.cpp src/cli/report.cpp)
target_link_libraries(nybble_commands PRIVATE CLI11::CLI11)
foreach(target nybble_checkpoint_core nybble_dialects nybble_commands)
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
endforeach()
foreach(target nybble_dialects nybble_commands) # No time is spent in these.
  target_compile_options(${target} PRIVATE -O1)
endforeach()

nybble_objects(nybble_bench src/bench/*.cpp)
target_compile_definitions(nybble_bench PRIVATE NYBBLE_CUDA=$<BOOL:${NYBBLE_CUDA}>)
target_link_libraries(nybble_bench PRIVATE ${cuda_libraries})

nybble_objects_of(objects commands bench ${bench_kernels})
add_library(nybble_tools STATIC ${objects})
target_link_libraries(nybble_tools PUBLIC nybble_checkpoint nybble_internal nlohmann_json::nlohmann_json)

add_executable(nybble_cli src/cli/main.cpp)
set_target_properties(nybble_cli PROPERTIES OUTPUT_NAME nybble)
target_link_libraries(nybble_cli PRIVATE nybble_tools)
include(cmake/package.cmake)

if(NYBBLE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB sources CONFIGURE_DEPENDS python/binding/*.cpp)
  nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  set_target_properties(_core PROPERTIES UNITY_BUILD ON)
  target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
  target_link_libraries(_core PRIVATE nybble_tools)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL) # PyTorch brings a CUDA runtime and an fmt of its own.
  install(TARGETS _core DESTINATION nybble COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(NYBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(NYBBLE_CUDA)
    foreach(sweep sweep_decode sweep_prefill)
      add_executable(${sweep} bench/${sweep}.cpp)
      target_compile_options(${sweep} PRIVATE -O1)
      target_link_libraries(${sweep} PRIVATE nybble_tools)
    endforeach()
  endif()
endif()

if(NYBBLE_FUZZ)
  add_executable(fuzz_checkpoint tests/fuzz/fuzz_checkpoint.cpp tests/cpp/checkpoint/samples.cpp)
  target_link_libraries(fuzz_checkpoint PRIVATE nybble_tools -fsanitize=fuzzer)
endif()
