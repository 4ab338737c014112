find_package(GTest CONFIG REQUIRED)

nybble_objects(nybble_op_tests support/*.cpp formats/*.cpp ops/*.cpp plan/*.cpp decoder/*.cpp)
nybble_objects(nybble_checkpoint_tests checkpoint/*.cpp)
set(parts op_tests checkpoint_tests)
if(NYBBLE_CUDA)
  nybble_objects(nybble_cuda_tests cuda/*.cpp)
  list(APPEND parts cuda_tests)
endif()
foreach(part ${parts})
  target_link_libraries(nybble_${part} PRIVATE nlohmann_json::nlohmann_json GTest::gtest)
  # Compiling takes longer than running.
  target_compile_options(nybble_${part} PRIVATE $<IF:$<STREQUAL:${part},checkpoint_tests>,-O0,-O1>)
endforeach()

nybble_objects_of(objects ${parts})
add_executable(nybble_tests ${objects})
target_link_libraries(nybble_tests PRIVATE nybble_tools GTest::gtest_main)
target_link_options(nybble_tests PRIVATE LINKER:--wrap=rename) # So that a test can fail a write at every step.
set_target_properties(nybble_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GoogleTest)
gtest_discover_tests(nybble_tests DISCOVERY_MODE PRE_TEST)

# Includes do not show a call through a public header. These links fail if a back end calls the layers above it.
function(links_alone name)
  nybble_objects_of(objects base ${ARGN})
  add_library(${name} MODULE ${objects})
  target_link_libraries(${name} PRIVATE nybble_internal ${cuda_libraries})
  if(NOT CMAKE_CXX_FLAGS MATCHES sanitize)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()
links_alone(nybble_cpu_alone cpu cpu_isa)
links_alone(nybble_cuda_alone cuda_plan ${cuda_parts})

# The program as a machine without nvcc builds it.
nybble_objects(nybble_bench_without_cuda ${PROJECT_SOURCE_DIR}/src/bench/*.cpp ${PROJECT_SOURCE_DIR}/src/cli/main.cpp)
target_compile_definitions(nybble_bench_without_cuda PRIVATE NYBBLE_CUDA=0)
target_compile_options(nybble_bench_without_cuda PRIVATE -O1)
nybble_objects_of(objects base cpu cpu_isa cuda_plan cuda_absent ops checkpoint_core dialects commands bench_without_cuda)
add_executable(nybble_without_cuda ${objects})
target_link_libraries(nybble_without_cuda PRIVATE nybble_internal OpenSSL::Crypto)
add_test(NAME WithoutCuda.RunsOnTheCpu COMMAND nybble_without_cuda bench --layers 0.5B --formats fp8 --tokens 1)
add_test(NAME WithoutCuda.SaysWhyItHasNoGpu COMMAND nybble_without_cuda bench --device cuda)
set_tests_properties(WithoutCuda.SaysWhyItHasNoGpu PROPERTIES PASS_REGULAR_EXPRESSION "built without nvcc")
