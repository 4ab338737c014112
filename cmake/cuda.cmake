# The CUDA back end. It sets cuda_parts and bench_kernels, which name object libraries, and cuda_libraries.
find_package(CUDAToolkit 12.5 REQUIRED)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real) # GPUs that have no machine code here compile the sm_80 PTX.
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
if(NYBBLE_QUICK_KERNELS AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  set(quick -Ofc=max)
endif()

# The runtime is static and cuBLASLt is opened on first use, so a CUDA build starts on any machine.
set(cuda_libraries CUDA::cudart_static ${CMAKE_DL_LIBS})

nybble_objects(nybble_cuda_host
  src/cuda/runtime/*.cpp src/cuda/linear/*.cpp src/cuda/linear/*/*.cpp src/cuda/experts/*.cpp src/cuda/produce/*.cpp
  src/cuda/backend.cpp)
target_compile_definitions(nybble_cuda_host PRIVATE NYBBLE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(nybble_cuda_host PRIVATE ${cuda_libraries})
set(cuda_parts cuda_host)

function(nybble_kernels part options)
  nybble_objects(nybble_${part} ${ARGN})
  target_compile_options(nybble_${part} PRIVATE $<$<NOT:$<BOOL:${quick}>>:-lineinfo> ${options})
  set(cuda_parts ${cuda_parts} ${part} PARENT_SCOPE)
endfunction()

nybble_kernels(cuda_kernels "${quick}"
  src/cuda/runtime/*.cu src/cuda/linear/generic/*.cu src/cuda/choose/*.cu
  src/cuda/mixers/append.cu src/cuda/mixers/attention.cu src/cuda/mixers/delta.cu
  src/cuda/linear/decode/decode_plain.cu src/cuda/experts/experts_route.cu src/cuda/experts/router.cu)
nybble_kernels(producers "" src/cuda/produce/*.cu) # Always optimised, since a test reads their stack frames.

# The largest kernels are compiled once for each format, so that they build in parallel. wgmma is Hopper's alone.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|native|all)")
  set(for_hopper ON)
  nybble_kernels(tiled_attention "" src/cuda/mixers/tiles_sm90.cu)
  set_target_properties(nybble_tiled_attention PROPERTIES CUDA_ARCHITECTURES 90a-real)
else()
  target_sources(nybble_cuda_host PRIVATE src/cuda/no_wgmma.cpp)
  set_source_files_properties(src/cuda/no_wgmma.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
foreach(format nvfp4 mxfp4 mxfp8 fp8 fp8_block)
  # A test reads their machine code, so a quick build optimises those of two formats. For the others, prefill stops at PTX.
  set(options "")
  set(kind real)
  if(NYBBLE_QUICK_KERNELS AND NOT format MATCHES "nvfp4|fp8_block")
    set(options "${quick}")
    set(kind virtual)
  endif()
  nybble_kernels(${format}_decode "${options};-DNYBBLE_FORMAT=${format}"
    src/cuda/linear/decode/decode_format.cu src/cuda/experts/experts_decode_format.cu)
  if(NOT for_hopper)
    continue()
  endif()
  nybble_kernels(${format}_prefill "${options};-DNYBBLE_FORMAT=${format}"
    src/cuda/linear/prefill/*_format.cu src/cuda/experts/experts_prefill_format.cu)
  set_target_properties(nybble_${format}_prefill PROPERTIES CUDA_ARCHITECTURES 90a-${kind})
endforeach()

nybble_objects(nybble_bench_kernels src/bench/kernels.cu)
set(bench_kernels bench_kernels)
