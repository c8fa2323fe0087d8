ckptd_library(ckptd_common *.cpp)
target_link_libraries(ckptd_common PRIVATE Boost::headers nlohmann_json::nlohmann_json PkgConfig::hwy Threads::Threads)
ckptd_skip_slow_passes(ckptd_common)
# Highway includes this file again for each instruction set. Unoptimised, it would take most of the tests' time.
# Without the expensive optimisations, GCC leaves out the vzeroupper that keeps the caller's SSE code fast.
set_source_files_properties(state/simd.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;$<$<CXX_COMPILER_ID:GNU>:-fexpensive-optimizations>")
