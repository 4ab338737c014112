# What `cmake --install` leaves: the program, the headers, the libraries, and their package for find_package().
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)

install(TARGETS nybble_cli)
install(DIRECTORY include/nybble TYPE INCLUDE)
install(TARGETS nybble nybble_checkpoint EXPORT nybble-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT nybble-targets NAMESPACE nybble:: DESTINATION ${package_dir})

configure_file(cmake/nybble-config.cmake.in package/nybble-config.cmake @ONLY)
write_basic_package_version_file(package/nybble-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
