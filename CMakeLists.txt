cmake_minimum_required(VERSION 3.25)
project(ckptd VERSION 0.1.0 LANGUAGES NONE)  # Dependencies.cmake looks for the compilers

option(CKPTD_TESTS "Build the tests and benchmarks" OFF)
option(CKPTD_WERROR "Treat warnings as errors" OFF)
set(CKPTD_SANITIZE "" CACHE STRING "The value for -fsanitize")

include(cmake/Dependencies.cmake)
include(GNUInstallDirs)
include(cmake/Toolchain.cmake)

# The slowest to compile come first, so that no core idles at the end.
add_subdirectory(libclient)
add_subdirectory(store)
add_subdirectory(common)
add_subdirectory(cli)
add_subdirectory(daemon/server)
add_subdirectory(exchange)
add_subdirectory(daemon/core)
if(SKBUILD)
  add_subdirectory(python)
endif()
add_subdirectory(remote)
include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Package.cmake)
endif()

if(CKPTD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
