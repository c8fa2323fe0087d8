cmake_minimum_required(VERSION 3.25)
project(ckptd VERSION 0.1.0 LANGUAGES C CXX)

option(CKPTD_TESTS "Build the tests and benchmarks" OFF)
option(CKPTD_WERROR "Treat warnings as errors" OFF)
set(CKPTD_SANITIZE "" CACHE STRING "The value for -fsanitize")

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(common)
#LATER
