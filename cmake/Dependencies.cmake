# Finds the compilers and libraries. It goes on after one that is missing, so that one message lists them all.
set(ckptd_missing "")

# ckptd_need(FOUND WHAT DEBIAN FEDORA CONDA). The last three are its package's name there.
macro(ckptd_need found what debian fedora conda)
  if(NOT ${found})
    string(APPEND ckptd_missing "    ${what}\n")
    string(APPEND ckptd_missing_debian " ${debian}")
    string(APPEND ckptd_missing_fedora " ${fedora}")
    string(APPEND ckptd_missing_conda " ${conda}")
  endif()
endmacro()

# ckptd_find(NAME VERSION HEADER DEBIAN FEDORA CONDA). A NAME like libNAME is pkg-config's, and gives PkgConfig::NAME.
macro(ckptd_find name version header debian fedora conda)
  string(STRIP "${name} ${version}" ckptd_wanted)
  if(NOT ckptd_has_compiler OR NOT PKG_CONFIG_FOUND)  # the real searches need both
    find_file(ckptd_found_${name} ${header} NO_CACHE)
  elseif(${name} MATCHES "^lib(.*)")
    set(ckptd_module ${CMAKE_MATCH_1})
    pkg_check_modules(${ckptd_module} QUIET IMPORTED_TARGET ${name})
    set(ckptd_found_${name} ${${ckptd_module}_FOUND})
  else()
    find_package(${name} ${version} QUIET CONFIG)
    set(ckptd_found_${name} ${${name}_FOUND})
  endif()
  ckptd_need(ckptd_found_${name} "${ckptd_wanted}" ${debian} ${fedora} ${conda})
endmacro()

set(ckptd_has_compiler "${CMAKE_CXX_COMPILER}")
if(NOT ckptd_has_compiler)
  include(CheckLanguage)
  check_language(CXX)
  set(ckptd_has_compiler "${CMAKE_CXX_COMPILER}")
  # The check's result lacks any arguments that are in $CXX.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
endif()
if(ckptd_has_compiler)
  enable_language(C CXX)
  find_package(Threads REQUIRED)
endif()
set(ckptd_has_cxx20 "${ckptd_has_compiler}")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  set(ckptd_has_cxx20 OFF)
endif()
ckptd_need(ckptd_has_cxx20 "a C++20 compiler, such as GCC 12 or Clang 14" g++ gcc-c++ cxx-compiler)
find_package(PkgConfig QUIET)
ckptd_need(PKG_CONFIG_FOUND pkg-config pkg-config pkgconf-pkg-config pkg-config)
if(SKBUILD)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  ckptd_need(Python_FOUND "Python's headers" python3-dev python3-devel python)
endif()

ckptd_find(Boost 1.74 boost/asio.hpp libboost-dev boost-devel libboost-devel)
ckptd_find(CLI11 "" CLI/CLI.hpp libcli11-dev cli11-devel cli11)
ckptd_find(libhwy "" hwy/highway.h libhwy-dev highway-devel libhwy)
ckptd_find(liburing "" liburing.h liburing-dev liburing-devel liburing)
ckptd_find(libxxhash "" xxhash.h libxxhash-dev xxhash-devel xxhash)
ckptd_find(libzstd "" zstd.h libzstd-dev libzstd-devel zstd)
ckptd_find(nlohmann_json 3.11 nlohmann/json.hpp nlohmann-json3-dev json-devel nlohmann_json)
ckptd_find(spdlog "" spdlog/spdlog.h libspdlog-dev spdlog-devel spdlog)
ckptd_find(tomlplusplus "" toml++/toml.h libtomlplusplus-dev tomlplusplus-devel tomlplusplus)

if(ckptd_missing)
  # CMake leaves indented lines as they are.
  message(FATAL_ERROR "ckptd cannot be built from source without these:\n${ckptd_missing}"
    "One of these commands installs them:\n"
    "    sudo apt install${ckptd_missing_debian}\n"
    "    sudo dnf install${ckptd_missing_fedora}\n"
    "    conda install -c conda-forge${ckptd_missing_conda}\n"
    "A wheel needs none of them, and no root: see docs/install.md.")
endif()

if(CKPTD_SPDLOG_HEADER_ONLY)
  set_target_properties(spdlog::spdlog PROPERTIES
    INTERFACE_COMPILE_DEFINITIONS "SPDLOG_FMT_EXTERNAL;FMT_HEADER_ONLY" INTERFACE_LINK_LIBRARIES "")
endif()
