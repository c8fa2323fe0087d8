find_package(Catch2 REQUIRED)
include(Catch)

add_subdirectory(fuzz)

add_library(ckptd_fake_cuda SHARED support/fake_cuda.cpp)
ckptd_target(ckptd_fake_cuda)
set_target_properties(ckptd_fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
# It gives types of its own to the handles that are opaque to the driver's callers.
target_compile_options(ckptd_fake_cuda PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)

ckptd_library(ckptd_simulation simulation/*.cpp EXCEPT simulation/crash_test.cpp simulation/peers_test.cpp)
target_link_libraries(ckptd_simulation PUBLIC ckptd_core ckptd_exchange)

# The simulation runs one thread at a time, so TSan has nothing to find in it.
if(CKPTD_SANITIZE STREQUAL thread)
  set(without_races simulation/crash_test.cpp simulation/peers_test.cpp)
endif()
ckptd_program(ckptd_tests *_test.cpp support/support.cpp EXCEPT ${without_races})
target_link_libraries(ckptd_tests PRIVATE
  ckptd_simulation ckptd_fuzz_targets ckptd_core ckptd_fake_cuda Catch2::Catch2WithMain)
set(daemon $<TARGET_FILE:ckptd>)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  add_library(ckptd_large_pages OBJECT support/large_pages.c)
  target_link_libraries(ckptd_tests PRIVATE ckptd_large_pages)
  target_link_libraries(ckptd PRIVATE ckptd_large_pages)
  # The emulator does not follow an exec.
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR "' '" emulator)
  file(GENERATE OUTPUT emulated-ckptd CONTENT "#!/bin/sh\nexec '${emulator}' '${daemon}' \"$@\"\n"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(daemon ${CMAKE_CURRENT_BINARY_DIR}/emulated-ckptd)
endif()
target_compile_definitions(ckptd_tests PRIVATE CKPTD_DAEMON_PROGRAM="${daemon}")
target_compile_options(ckptd_tests PRIVATE -O0)  # Catch2's macros are slow to optimise
ckptd_link_first(ckptd_tests ckptd_common ckptd_store ckptd_core ckptd_client_static ckptd_simulation)
# An RPATH, unlike a RUNPATH, comes before any real driver on LD_LIBRARY_PATH.
target_link_options(ckptd_tests PRIVATE -Wl,--disable-new-dtags)
add_dependencies(ckptd_tests ckptd)
# A sanitizer's report from the daemon shows only in the output.
catch_discover_tests(ckptd_tests PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION Sanitizer
  ENVIRONMENT CKPTD_ABORT_ON_ASSERT=1)

# The C++ side of test_interop.py.
ckptd_program(ckptd_interop support/interop.cpp)
target_link_libraries(ckptd_interop PRIVATE ckptd::client)
target_compile_options(ckptd_interop PRIVATE -O0)
add_dependencies(ckptd_interop ckptd)

set(flags "-Wall -Wextra -Wpedantic")
if(CKPTD_WERROR)
  string(APPEND flags " -Werror")
endif()
if(CKPTD_SANITIZE)
  string(APPEND flags " -fsanitize=${CKPTD_SANITIZE}")
endif()
set(c_flags ${flags})
if(CKPTD_SANITIZE AND CMAKE_C_COMPILER_ID STREQUAL Clang)  # the library needs UBSan's C++ half
  string(APPEND c_flags " -fsanitize-link-c++-runtime -lstdc++")
endif()
add_test(NAME installed_examples COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/packaging/installed_examples.sh
  ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
set_tests_properties(installed_examples PROPERTIES TIMEOUT 300
  ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CFLAGS=${c_flags};CXXFLAGS=${flags}")
