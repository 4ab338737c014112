find_package(GTest CONFIG REQUIRED)

# They see nothing of CUDA, so a compiler cache serves every kind of build.
add_library(nybble_checkpoint_tests OBJECT checkpoint/checkpoint_test.cpp checkpoint/dialects_test.cpp checkpoint/output_test.cpp checkpoint/samples.cpp)
set_target_properties(nybble_checkpoint_tests PROPERTIES UNITY_BUILD ON)
target_compile_options(nybble_checkpoint_tests PRIVATE -O0)
target_include_directories(nybble_checkpoint_tests PRIVATE ../../include ../../src)
target_link_libraries(nybble_checkpoint_tests PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json GTest::gtest)

add_executable(nybble_tests
  plan/choose_test.cpp
  decoder/decoder_test.cpp
  formats/elements_test.cpp
  ops/experts_test.cpp
  ops/fp8_test.cpp
  ops/fused_test.cpp
  ops/input_test.cpp
  ops/linear_test.cpp
  plan/native_test.cpp
  ops/produce_test.cpp
  support/support.cpp
  ops/weight_test.cpp)
target_compile_options(nybble_tests PRIVATE -O1) # Compiling takes longer than running.
target_link_libraries(nybble_tests PRIVATE nybble_checkpoint_tests nybble_tools GTest::gtest_main)
set_target_properties(nybble_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GoogleTest)
gtest_discover_tests(nybble_tests DISCOVERY_MODE PRE_TEST)
