ckptd_library(ckptd_store *.cpp EXCEPT format/avx2/hash.cpp format/avx512/hash.cpp)
target_link_libraries(ckptd_store PUBLIC ckptd_common PRIVATE PkgConfig::uring PkgConfig::xxhash PkgConfig::zstd)

# These stand in for the xxHash library, so they are optimised and free of sanitizers in every build.
function(add_hash_kernel source option)
  target_sources(ckptd_store PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES
    COMPILE_OPTIONS "-O2;-fno-sanitize=all;${option}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_hash_kernel(format/avx2/hash.cpp -mavx2)
  add_hash_kernel(format/avx512/hash.cpp -mavx512f)
endif()
