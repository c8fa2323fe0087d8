if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Each target is one translation unit, which takes a third of the time. The `release` preset turns that off,
# so that a change rebuilds only its own files, unless CKPTD_UNITY=ON is in the environment.
option(CMAKE_UNITY_BUILD "Compile each target as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CKPTD_CCACHE ccache)
if(CKPTD_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CKPTD_CCACHE})
endif()

if(CKPTD_SANITIZE)
  add_compile_options(-fsanitize=${CKPTD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CKPTD_SANITIZE})
endif()

# An install is built once, from cold. So it parses the common headers once for all units, which would defeat
# ccache in the builds for development. And it runs no more compilers than there are cores.
if(CMAKE_UNITY_BUILD AND NOT CKPTD_TESTS)
  set(CKPTD_IS_INSTALL ON)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS ckptd_compile=${cores})
  set(CMAKE_JOB_POOL_COMPILE ckptd_compile)

  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(ckptd_headers OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
  target_include_directories(ckptd_headers PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_precompile_headers(ckptd_headers PRIVATE <algorithm> <array> <atomic> <charconv> <chrono> <cmath>
    <condition_variable> <deque> <filesystem> <functional> <map> <memory> <mutex> <numeric> <optional> <set> <span>
    <sstream> <string> <thread> <unordered_map> <unordered_set> <variant> <vector> <ckptd/checkpointer.hpp>)
endif()

# Gives one of the project's targets its include paths and warnings.
function(ckptd_target name)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  if(CKPTD_IS_INSTALL)
    target_precompile_headers(${name} REUSE_FROM ckptd_headers)
    # Programs would get -fPIE, which the precompiled headers do not fit.
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${name} PRIVATE -fPIC)
    return()  # an install spends no time on warnings
  endif()
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    # GCC 12 raises these falsely within std::string, std::optional and std::variant.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    $<$<CXX_COMPILER_ID:Clang>:-Werror=thread-safety>
    $<$<BOOL:${CKPTD_WERROR}>:-Werror>)
endfunction()

# ckptd_sources(TARGET PATTERN... [EXCEPT FILE...]). A pattern reaches into subfolders.
function(ckptd_sources name)
  cmake_parse_arguments(ARG "" "" EXCEPT ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARG_UNPARSED_ARGUMENTS})
  list(REMOVE_ITEM sources ${ARG_EXCEPT})
  target_sources(${name} PRIVATE ${sources})
  ckptd_target(${name})
endfunction()

function(ckptd_library name)
  add_library(${name} STATIC)
  ckptd_sources(${name} ${ARGN})
endfunction()

function(ckptd_program name)
  add_executable(${name})
  ckptd_sources(${name} ${ARGN})
endfunction()

# For code that touches no tensor's bytes and no tree's nodes, where full optimisation costs only build time.
function(ckptd_optimize_lightly)
  foreach(name ${ARGN})
    target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-Og>)
  endforeach()
endfunction()

# For code that walks trees, and leaves the bytes to vector kernels. It gains from inlining, and not from these
# passes, which take a fifth of GCC's time.
function(ckptd_skip_slow_passes name)
  if(CKPTD_IS_INSTALL AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_compile_options(${name} PRIVATE -fno-code-hoisting -fno-expensive-optimizations -fno-gcse -fno-ipa-icf
      -fno-reorder-blocks-and-partition -fno-schedule-insns2 -fno-tree-pre -fno-tree-vrp)
  endif()
endfunction()

# For a program with sources that are optimised less. The linker keeps the first copy of each template, and
# theirs would slow down all the rest, so the fully optimised libraries go ahead of them.
function(ckptd_link_first name)
  foreach(library ${ARGN})
    target_link_options(${name} PRIVATE "LINKER:--whole-archive,$<TARGET_FILE:${library}>,--no-whole-archive")
  endforeach()
endfunction()
