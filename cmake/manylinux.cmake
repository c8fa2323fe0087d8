# The toolchain file for wheels that run on glibc 2.28. scripts/manylinux-toolchain installs what it names.
get_filename_component(toolchain ${CMAKE_CURRENT_LIST_DIR}/../build/manylinux/toolchain ABSOLUTE)
cmake_host_system_information(RESULT machine QUERY OS_PLATFORM)
set(CMAKE_C_COMPILER ${toolchain}/bin/${machine}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${toolchain}/bin/${machine}-conda-linux-gnu-g++)
set(PKG_CONFIG_EXECUTABLE ${toolchain}/bin/pkgconf CACHE FILEPATH "")
set(CMAKE_PREFIX_PATH ${toolchain})
# GCC 14 rejects them under most targets' options, and they would defeat ccache.
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
# That is where auditwheel finds the libraries to bundle.
set(CMAKE_INSTALL_RPATH ${toolchain}/lib)

# The libstdc++ of those systems predates C++20. So each program has its own, and needs no C++ shared library.
set(CKPTD_SPDLOG_HEADER_ONLY ON)
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-pthread -static-libstdc++ -Wl,--as-needed,--gc-sections,-z,relro,-z,now")
endforeach()
