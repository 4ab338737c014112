find_package(GTest CONFIG REQUIRED)

add_executable(nybble_tests
  checkpoint_test.cpp
  choose_test.cpp
  elements_test.cpp
  linear_test.cpp
  support.cpp
  weight_test.cpp)
target_link_libraries(nybble_tests PRIVATE nybble_tools GTest::gtest_main)
set_target_properties(nybble_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GoogleTest)
gtest_discover_tests(nybble_tests DISCOVERY_MODE PRE_TEST)
