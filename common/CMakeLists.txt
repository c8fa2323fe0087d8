ckptd_library(ckptd_common *.cpp)
target_link_libraries(ckptd_common PRIVATE Boost::headers nlohmann_json::nlohmann_json PkgConfig::hwy Threads::Threads)
ckptd_skip_slow_passes(ckptd_common)
# Highway includes this file again for each instruction set. Unoptimised, it would take most of the tests' time.
set_source_files_properties(state/simd.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
